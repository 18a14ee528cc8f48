"""Kills what is left of a tagged process tree, without the slow import of psutil if nothing is left."""

from __future__ import annotations

from collections.abc import Container

from . import process_tags


def kill_tagged(tags: Container[int]) -> None:
    """Kill the processes that carry one of these tags, and their descendants."""
    if process_tags.in_use(tags):
        from . import process_tree

        process_tree.kill_tagged(tags)
