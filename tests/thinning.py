"""A pytest plugin that keeps the default run of this suite short. ``--thorough`` runs everything.

By default it deselects the tests that are marked ``thorough``. Where a test is parametrised over start
methods and other values, it also runs each combination of the other values under only one start method.
"""


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run every combination, and the slowest tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: a slow test, which runs only under --thorough")
    config.addinivalue_line("markers", "any_method: one start method will do, except under --thorough")


def pytest_collection_modifyitems(config, items):
    if config.getoption("thorough"):
        return
    by_function = {}
    for item in items:
        if not item.get_closest_marker("thorough"):
            by_function.setdefault((item.parent, item.originalname), []).append(item)
    kept = set()
    for cases in by_function.values():
        kept.update(select_cases(cases))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def select_cases(cases):
    """Return the cases of one test function that the default run keeps.

    Cases that differ only in their start method form a row. One case of each row is kept, and successive rows
    use different start methods. All cases are kept if the function is not parametrised over start methods, or
    if it has only one row and is not marked ``any_method``.
    """
    rows = {}
    for item in cases:
        params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        start_method = params.pop("method", None)
        if not start_method:
            start_method = params.pop("mp_start_method", None)
        if not start_method:
            return cases
        # Values are compared by identity, because they may not be hashable.
        row_key = tuple(id(value) for value in params.values())
        rows.setdefault(row_key, []).append(item)
    if len(rows) == 1 and not cases[0].get_closest_marker("any_method"):
        return cases
    # The first row gets the last start method, and each later row steps back by one.
    return [row[-number % len(row)] for number, row in enumerate(rows.values(), 1)]
