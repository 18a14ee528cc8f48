"""Launches groups of ranks, supervises them, stops them and cleans up.

Runs in: the controller.
May import: every package but ``_api`` and ``_plugin``, and not pytest.
"""
