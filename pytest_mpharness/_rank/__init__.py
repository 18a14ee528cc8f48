"""A rank's life from its start to its exit, and what the user's code calls inside it.

Runs in: a rank.
May import: ``_util``, ``_host``, ``_system`` and ``_protocol``.
"""
