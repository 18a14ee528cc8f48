"""Repeats in the ranks the patches that wide fixtures have made in the controller.

A wide fixture runs once, in the controller, and often exists to redirect a database or to mock a service. A
newly forked rank inherits those patches, but any other rank would run without them. Running the fixture again
in each rank is no solution, since that would also start its servers and create its databases again. Instead:

1. In the controller, ``recorder`` watches each wide fixture during its set-up. It records each patch, and
   each assignment of plain data to one of the project's globals, as a *change*.
2. At a launch, ``packing`` pickles the changes that are still in force. Each one goes with a route (see
   ``slots``), which lets a rank find the patched attribute or item in its own process.
3. In the rank, ``applying`` makes the same changes. A patch that could not be pickled is replaced by a
   tripwire (see ``tripwires``), which fails the test if it is used.

If a fixture seems to exist for an effect that cannot be detected or sent, ``findings`` adds a note about it
to the terminal summary.
"""
