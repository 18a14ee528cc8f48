"""One file for each other plugin that needs the harness's help.

Most files are pytest plugins that use the harness's own hooks. ``registry`` imports one of those only if its
plugin is active. A rank calls ``anyio``, ``controller_only``, ``hypothesis`` and ``rerunfailures`` directly.

Runs in: the controller and ranks.
May import: ``forwarding``, and what that may.
"""
