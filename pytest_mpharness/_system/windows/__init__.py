"""The Windows implementation of the platform calls.

Each module offers the same interface as the module of the same name in ``unix``, which documents it. The
docstrings here describe what is different on Windows.

Runs in: any process.
May import: ``_util`` and ``_system``.
"""
