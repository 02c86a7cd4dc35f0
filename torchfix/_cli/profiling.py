"""The `profile` command, as text and as JSON."""

import linecache
import os
import signal
import sys
import textwrap
from contextlib import suppress
from typing import Dict, List, Optional, Tuple

from .._base import processes
from .._reports import gather, texts
from . import advice, inspection, measurements, ranks, sampling
from .advice import Facts, percent

_WIDTH, _BAR = 100, 40


def profile(pid: int, seconds: float, as_json: bool) -> None:
    interrupts: List[int] = []

    def on_ctrl_c(signum: int, frame: object) -> None:
        interrupts.append(signum)
        signal.signal(signum, signal.default_int_handler)

    def goes_on(elapsed: float) -> bool:
        _show_progress(
            f"Watching: {elapsed:.0f} of {seconds:g} s. Ctrl-C prints the result so far."
        )
        return not interrupts

    signal.signal(signal.SIGINT, on_ctrl_c)
    found, by_pid = ranks.ask(pid)
    # These come first, because the job may end meanwhile.
    sizes = ranks.memory_of(rank.pid for rank in found if as_json)
    data = [inspection.as_data(rank._replace(loaders=[]), by_pid, sizes) for rank in found]
    titles = [inspection.title(rank) for rank in found]
    folders = [_folder(rank.pid) for rank in found]
    try:
        job = sampling.watch([rank.pid for rank in found], seconds, goes_on)
    finally:
        _show_progress("")
    texts = []
    for rank, watched, entry, title, folder in zip(found, job, data, titles, folders):
        seen = [(each, measurements.facts(each, watched.seconds)) for each in watched.seen()]
        stock = [each for each in rank.loaders if not each["on"]]
        entry.update(seconds=round(watched.seconds, 3), loaders=[*map(_as_data, seen), *stock])
        lines = [title]
        if not seen:
            lines.append("  No loader with workers ran in it while it was watched.")
        lines += [f"  {inspection.headline(each)}" for each in stock]
        for each in seen:
            lines += ["", *_as_lines(each, folder, has_others=len(seen) > 1)]
        if seen or stock or not any(other.loaders for other in job):  # A launcher has no loader.
            texts.append(lines)
    if as_json:
        inspection.print_json(data)
    else:
        inspection.print_text(texts)


def _folder(pid: int) -> str:
    """Its working directory, from which the files in its stacks may be named."""
    with suppress(OSError):
        return os.readlink(f"{processes.PROC}/{pid}/cwd")
    return os.curdir


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)


def _as_data(seen: Tuple[sampling.Loader, Facts]) -> Dict[str, object]:
    loader, facts = seen
    workers = [
        {
            **gather.worker_state(ranks.worker_from(each.number, each.status)),
            **inspection.condition(each.pid, each.stack, each.memory),
            "private_growth_bytes": _growth(each),
        }
        for each in loader.shown_workers()
    ]
    return {
        **ranks.loader_from(loader.header, []),
        "verdict": advice.verdict(facts, loader.header.kind_and_dataset()[1]),
        "waiting_share": round(facts.waiting, 3),
        "bound_by": advice.bound_by(facts),
        "batches_per_second": round(facts.batches_per_second, 3),
        "worker_time": {name: round(share, 3) for name, share in _worker_time(facts).items()},
        "computing_share": facts.computing and round(facts.computing, 3),
        "hot_lines": facts.hot_lines,
        "advice": advice.steps(facts),
        "workers": workers,
    }


def _as_lines(seen: Tuple[sampling.Loader, Facts], folder: str, has_others: bool) -> List[str]:
    loader, facts = seen
    rate, workers = facts.batches_per_second, facts.workers
    # After `random_split`, the loaders for training and for validation are both of a Subset.
    number = f" (id {loader.header.loader})" if has_others else ""
    lines = [
        advice.verdict(facts, loader.header.kind_and_dataset()[1] + number),
        f"  {rate:,.1f} batches a second over {facts.seconds:.1f} s. The time of its "
        f"{'worker' if workers == 1 else f'{workers} workers'}:",
    ]
    for name, share in _worker_time(facts).items():
        lines.append(f"    {name:9}{percent(share):>5}  {'#' * round(share * _BAR)}".rstrip())
    if facts.computing is not None:
        lines.append(
            f"  Loading computes {percent(facts.computing)} of its time, and waits for input "
            f"{percent(1 - facts.computing)}.{' Its hottest lines:' if facts.hot_lines else ''}"
        )
    for hot in (each for each in facts.hot_lines[:3] if each["share"] >= 0.03):
        file = os.path.join(folder, hot["file"])
        short = file.rpartition("-packages/")[2].replace(f"{folder}/", "", 1)
        calls = f", which calls {hot['calls']}" if hot["calls"] else ""
        where = f"{short}:{hot['line']} in {hot['function']}{calls}"
        lines.append(f"    {percent(hot['share']):>5}  {where}")
        source = linecache.getline(file, hot["line"]).strip()
        lines += [f"             {source}"[:_WIDTH]] if source else []
    sizes = [_size(each) for each in loader.shown_workers()]
    lines += ["  Each worker's private memory, and its growth:"] if sizes else []
    for start in range(0, len(sizes), 4):
        lines.append(f"    {''.join(each.ljust(24) for each in sizes[start : start + 4])}".rstrip())
    steps = advice.steps(facts)
    lines += ["  What to do:"] if steps else []
    for step in steps:
        lines += textwrap.wrap(
            step, _WIDTH, initial_indent="    - ", subsequent_indent=" " * 6, break_on_hyphens=False
        )
    return lines


def _worker_time(facts: Facts) -> Dict[str, float]:
    shares = {n: facts.activities.get(n, 0) for n in ("starting", "loading", "sending", "idle")}
    return {**shares, "loading": shares["loading"] + facts.activities.get("collating", 0)}


def _growth(worker: sampling.Worker) -> Optional[int]:
    if worker.memory is None or worker.first_memory is None or not worker.span():
        return None
    return worker.memory.private - worker.first_memory[1].private


def _size(worker: sampling.Worker) -> str:
    size, growth = worker.memory and texts.in_mib(worker.memory.private), _growth(worker)
    change = "" if growth is None else f" ({round(growth / 2**20):+,})"
    return f"{worker.number}: {size or 'not read'}{change}"
