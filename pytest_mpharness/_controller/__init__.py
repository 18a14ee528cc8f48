"""Launches groups of ranks, supervises them, stops them and cleans up.

Start reading at ``launching.launch``. It creates a ``Group``, which decides when to stop ranks, and a
``RankStarter``, which creates their processes. The group's ``Supervisor`` watches those processes, and holds
a ``RankHandle`` for each.

Runs in: the controller.
May import: every package but ``_api`` and ``_plugin``, and not pytest.
"""
