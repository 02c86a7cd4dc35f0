"""Where the main process spends the benchmark's short epoch, in ms. TORCHFIX_DISABLE=1: stock."""

import os
from collections import Counter
from multiprocessing.process import BaseProcess
from time import perf_counter as now
from typing import Any

from torchfix._caller import launch, stopping
from torchfix._doctor.parts import Samples, loader

EPOCHS = 30
spent: Any = Counter()


def timed(owner: Any, name: str, title: str) -> None:
    function = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start = now()
        try:
            return function(*args, **kwargs)
        finally:
            spent[title] += now() - start

    setattr(owner, name, wrapper)


if __name__ == "__main__":
    heap = bytearray(b"x") * (2 << 30)
    batches = loader(Samples(16), batch_size=2, num_workers=4, worker_init_fn=None)
    list(batches)
    timed(os, "fork", "fork")
    timed(BaseProcess, "join", "waiting for workers to exit")
    timed(stopping, "stop_all", "waiting for workers to exit")
    timed(launch, "wait_until_guarded", "waiting for new workers' handlers")
    start = now()
    for _ in range(EPOCHS):
        list(batches)
    total = now() - start
    spent["all else"] = total - sum(spent.values())
    for title, seconds in [*spent.items(), ("total", total)]:
        print(f"{title:36}{seconds / EPOCHS * 1e3:6.1f}")
