"""The clock for our time limits."""

import time
from functools import partial
from typing import Callable

# A program's tests may freeze or move `time.monotonic`. freezegun does, under any name that a
# module has given it, but spares multiprocessing. So stock torch's limits run on, and ours must.
now: Callable[[], float] = (
    partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    if hasattr(time, "CLOCK_MONOTONIC")
    else time.monotonic
)
