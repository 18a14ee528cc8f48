"""Defines what crosses between processes: messages, pickled values, errors, stacks and coverage data.

Runs in: both ends of a channel.
May import: ``_util``, ``_host`` and ``_system``.
"""
