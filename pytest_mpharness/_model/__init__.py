"""Options, outcomes, exceptions, and the pure rules that judge a rank.

Runs in: mostly the controller.
May import: ``_util``, ``_host``, ``_system`` and ``_protocol``.
"""
