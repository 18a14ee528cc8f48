"""Gives ranks the protection that fixtures of wider scope give a plain test.

Such a fixture runs once, in the controller, and often exists to redirect a database or to mock a service.
A rank that is not a fresh fork would run without that. So:

1. ``recorder`` watches each of these fixtures as it sets up, and records what it patches or assigns.
2. ``packing`` pickles the changes that are in force at a launch, and says where each belongs.
3. ``applying`` makes the same changes in the rank. Where a patch could not be pickled, it puts one of the
   ``tripwires`` in its place, which fails the test if it is used.

A fixture that seems to be there for an effect that cannot be seen or carried gets a note from ``findings``.
"""
