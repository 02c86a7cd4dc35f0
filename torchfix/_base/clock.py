"""The clock for our time limits. Runs anywhere."""

import time
from functools import partial
from typing import Callable

# macOS's CLOCK_MONOTONIC runs on while the machine sleeps, and stock torch's time limits do not.
_CLOCK = getattr(time, "CLOCK_UPTIME_RAW", getattr(time, "CLOCK_MONOTONIC", None))
# A program's tests may freeze `time.monotonic`. freezegun replaces it in every module except those
# of multiprocessing, so stock torch's time limits keep running. Ours must keep running too.
now: Callable[[], float] = (
    partial(time.monotonic) if _CLOCK is None else partial(time.clock_gettime, _CLOCK)
)
