"""Plans a rank test, launches it, and merges the results of its ranks into one report.

Runs in: the controller. ``lifecycle`` has the hooks of every pytest session, so it runs in ranks too.
May import: every other package, and pytest.
"""
