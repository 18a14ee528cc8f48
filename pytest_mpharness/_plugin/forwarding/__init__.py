"""One file for each thing that a rank test sends: its message, its sender and its receiver.

Runs in: the controller and the ranks of a rank test.
May import: the modules of ``_plugin``, and what those may.
"""
