"""The clock for our time limits."""

import time
from functools import partial
from typing import Callable

# A program's tests may freeze `time.monotonic`. freezegun replaces it in every module except those
# of multiprocessing, so stock torch's time limits keep running. Ours must keep running too.
now: Callable[[], float] = (
    partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    if hasattr(time, "CLOCK_MONOTONIC")
    else partial(time.monotonic)
)
