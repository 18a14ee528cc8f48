"""Support for other pytest plugins, with one module for each plugin that needs it.

Most of these modules are pytest plugins that implement the harness's own hooks. ``registry`` imports such a
module only if the plugin that it supports is active. The ``rank`` package calls ``anyio``,
``controller_only``, ``hypothesis`` and ``rerunfailures`` directly.

Runs in: the controller, ranks and the fork server.
May import: ``forwarding``, and everything that ``forwarding`` may import.
"""
