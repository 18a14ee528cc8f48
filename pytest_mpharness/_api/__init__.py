"""The public objects: the context, ``ProcessGroup``, ``Role``, ``RankPool`` and ``Executor``.

Runs in: the controller.
May import: every package but ``_plugin``, and not pytest.
"""
