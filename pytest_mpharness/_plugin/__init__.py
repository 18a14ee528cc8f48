"""The pytest plugin: settings, the marker, parametrisation, fixture placement and driver tests.

Its subpackages form layers too, from the lowest: ``forwarding``, ``integrations``, ``rank``, ``controller``.

Runs in: the controller and the ranks of a rank test.
May import: every other package, and pytest. Only ``compat`` may import ``_pytest``.
"""
