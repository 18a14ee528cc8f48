"""The fork server, which imports modules once and then forks ranks that inherit them.

``main`` holds the loop that serves the controller's requests. The other modules check whether an import in
the fork server has the same result that it would have in each rank. The controller's side is in
``_controller/forkserver.py`` and ``_controller/preloading.py``.

Runs in: the fork server.
May import: ``_util``, ``_host``, ``_system``, ``_protocol`` and ``_rank``.
"""
