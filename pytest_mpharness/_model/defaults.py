"""The defaults that every run's header shows. The others are in ``options``, which loads later."""

import os
import sys

START_METHOD = "forkserver" if sys.platform == "linux" and hasattr(os, "fork") else "spawn"
NPROCS = 2
TIMEOUT = 300
