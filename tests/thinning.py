"""Keeps the default run short. `--thorough` runs everything."""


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
    kept = {item for cases in by_function.values() for item in thinned(cases)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def thinned(cases):
    """Of a matrix with start methods: each row once, and under the methods in turn."""
    rows = {}
    for item in cases:
        params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        if not (params.pop("method", None) or params.pop("mp_start_method", None)):
            return cases
        rows.setdefault(tuple(map(id, params.values())), []).append(item)
    if len(rows) == 1 and not cases[0].get_closest_marker("any_method"):
        return cases
    return [row[-number % len(row)] for number, row in enumerate(rows.values(), 1)]
