"""The defaults that every run's header shows. The others are in ``options``, which loads later."""

import sys

START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
NPROCS = 2
TIMEOUT = 300
