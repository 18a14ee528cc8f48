"""The pytest plugin: settings, the marker, parametrisation, fixture placement and driver tests.

The subpackages form layers. From the lowest to the highest, they are ``forwarding``, ``integrations``,
``rank`` and ``controller``.

Runs in: the controller and the ranks of a rank test.
May import: every other package, and pytest. Only ``compat`` may import ``_pytest``.
"""
