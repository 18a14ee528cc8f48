"""Plans a rank test, launches it, and merges the results of its ranks into one report.

Runs in: the controller. ``lifecycle`` holds hooks that every pytest session needs, so it runs in ranks too.
May import: every other package, and pytest.
"""
