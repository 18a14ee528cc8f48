"""The computations behind ``all_reduce`` and ``assert_same``, which run once a rank has all ranks' values.

Runs in: a rank.
May import: the same packages as ``_rank``.
"""
