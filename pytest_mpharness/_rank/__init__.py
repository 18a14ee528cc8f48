"""The code that runs a rank from its start to its exit, and the functions that user code calls in a rank.

Runs in: a rank.
May import: ``_util``, ``_host``, ``_system`` and ``_protocol``.
"""
