"""The public objects: the context, ``ProcessGroup``, ``Role``, ``RankPool`` and ``Executor``.

Runs in: the controller.
May import: every package except ``_plugin``. It must not import pytest.
"""
