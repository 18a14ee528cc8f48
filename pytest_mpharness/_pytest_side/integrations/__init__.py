"""One file for each other plugin that needs our help. Each is a pytest plugin that uses our own hooks.

A file is imported only if its plugin is active and the session uses the harness. It is registered in the
controller and in every rank.
"""
