"""What ``all_reduce`` and ``assert_same`` compute, once a rank has the values of all ranks.

Runs in: a rank.
May import: what ``_rank`` may.
"""
