"""Small helpers, with one subject in each file.

Runs in: any process.
May import: nothing else of the harness.
"""
