"""The Unix implementation of the platform calls. It has a fallback for each feature that only Linux has.

Runs in: any process.
May import: ``_util`` and ``_system``.
"""
