"""Defines the options, outcomes and exceptions of a launch, and the pure functions that judge a rank.

Runs in: mostly the controller.
May import: ``_util``, ``_host``, ``_system`` and ``_protocol``.
"""
