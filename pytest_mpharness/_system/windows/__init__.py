"""The Windows implementation of the platform calls.

Runs in: any process.
May import: ``_util`` and ``_system``.
"""
