"""The fork server, which imports modules once and forks ranks that then have them.

``main`` is its loop. The other modules check whether an import has the same result as in a rank.
The controller's side is in ``_controller/forkserver.py`` and ``_controller/preloading.py``.

Runs in: the fork server.
May import: ``_rank``, and what that may.
"""
