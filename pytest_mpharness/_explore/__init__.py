"""Searches for races and crash bugs: chooses each run's order or fault, and steps the ranks through it.

``steps``, ``choosers``, ``fairness``, ``strategies``, ``shrinking``, ``tokens``, ``search`` and ``table`` are
pure, and need no process. ``scheduler`` and the other modules carry out one run, and work only on Linux.

Runs in: the controller.
May import: ``_controller`` and everything that it may import.
"""
