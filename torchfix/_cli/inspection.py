"""The `inspect` command, as text and as JSON."""

import json
from typing import Dict, List, Optional

from .._base import processes
from .._base.protocols import TypedDict
from .._contract import Source
from .._reports import probes, texts
from .._reports.facts import Stack, name_source
from .._reports.gather import Loader, WorkerState
from . import ranks

_Sizes = Dict[int, Optional[probes.Memory]]


class _Frame(TypedDict):
    file: str
    line: int
    function: str


class _Condition(TypedDict):
    system_state: str
    memory_bytes: Optional[int]
    private_bytes: Optional[int]
    stack: Optional[List[_Frame]]


def inspect(pid: int, as_json: bool) -> None:
    found, by_pid = ranks.ask(pid)
    sizes = ranks.memory_of(each for rank in found for each in rank.pids())
    if as_json:
        print_json([as_data(rank, by_pid, sizes) for rank in found])
    else:
        print_text([_as_lines(rank, by_pid, sizes) for rank in found])


def only_job() -> int:
    pids = ranks.jobs()
    if not pids:
        raise ranks.CannotAsk("none of your processes has torch imported and torchfix on.")
    if len(pids) > 1:
        lines = [printable(f"  {pid:<9}{ranks.command(pid)[:200]}") for pid in pids]
        raise ranks.CannotAsk("\n".join([f"{len(pids)} jobs can answer. Give one's PID:", *lines]))
    return pids[0]


def print_json(entries: List[Dict[str, object]]) -> None:
    print(json.dumps({"processes": entries}, indent=2))


def print_text(texts: List[List[str]]) -> None:
    print("\n\n".join("\n".join(map(printable, lines)) for lines in texts))


def as_data(rank: ranks.Rank, by_pid: Dict[int, Stack], sizes: _Sizes) -> Dict[str, object]:
    def now(pid: int) -> _Condition:
        return condition(pid, by_pid.get(pid, ()), sizes.get(pid))

    loaders = [
        {**each, "workers": [{**worker, **now(worker["pid"])} for worker in each["workers"]]}
        for each in rank.loaders
    ]
    identity = {"pid": rank.pid, "rank": rank.number, "command": ranks.command(rank.pid)}
    return {**identity, **now(rank.pid), "loaders": loaders}


def condition(pid: int, stack: Stack, size: Optional[probes.Memory]) -> _Condition:
    kilobytes = processes.details(pid).get("VmRSS", "").partition(" ")[0]
    frames: List[_Frame] = [{"file": f, "line": line, "function": name} for f, line, name in stack]
    return {
        "system_state": processes.state(pid),
        "memory_bytes": int(kilobytes) * 1024 if kilobytes else None,
        "private_bytes": size.private if size else None,
        "stack": frames or None,
    }


def title(rank: ranks.Rank) -> str:
    number = "" if rank.number is None else f", rank {rank.number}"
    return f"Process {rank.pid}{number}: {ranks.command(rank.pid)[:200]}"


def _as_lines(rank: ranks.Rank, by_pid: Dict[int, Stack], sizes: _Sizes) -> List[str]:
    folder, stack = f"{processes.PROC}/{rank.pid}/cwd", by_pid.get(rank.pid, ())
    lines = [title(rank)]
    lines.append(f"  The main thread is {_activity(rank.pid, sizes)}{':' if stack else '.'}")
    lines += texts.render_stack(stack, 12, folder) or [_no_stack(rank.pid)]
    if not any(loader["on"] for loader in rank.loaders):
        lines.append("  It has no loader with workers now.")
    for loader in rank.loaders:
        lines.append(f"  {headline(loader)}")
        shown: Dict[Stack, int] = {}
        for worker in loader["workers"]:
            stack = by_pid.get(worker["pid"], ())
            first = shown.setdefault(stack, worker["id"]) if stack else worker["id"]
            text = f"    Worker {worker['id']} (pid {worker['pid']}) is {_doing(worker, sizes)}"
            if first != worker["id"]:
                lines.append(f"{text}, where worker {first} is.")
            else:
                lines.append(f"{text}{':' if stack else '.'}")
                lines += [f"  {line}" for line in texts.render_stack(stack, 8, folder)]
    return lines


def headline(loader: Loader) -> str:
    if not loader["on"]:
        return f"{loader['kind']} is not patched: {loader['reason']}."
    name = f"The loader of {loader['dataset']}" if loader["dataset"] else "A loader"
    seconds, batch = loader["waiting_seconds"], loader["waiting_for_batch"]
    if seconds is None:
        return f"{name} is not being waited for."
    return f"{name} has waited {seconds:.1f} s{'' if batch is None else f' for batch {batch}'}."


def _doing(worker: WorkerState, sizes: _Sizes) -> str:
    sample = "" if worker["sample"] is None else f" sample {worker['sample']} of"
    batch = "" if worker["batch"] is None else f"{sample} batch {worker['batch']}"
    return f"{worker['state']}{batch}{_source(worker)}, {_activity(worker['pid'], sizes)}"


def _source(worker: WorkerState) -> str:
    name, index, parts = worker["source_dataset"], worker["source_index"], worker["source_parts"]
    if name is None or (index == worker["sample"] and not parts):
        return ""
    return f" ({name_source(Source(name, index, tuple(parts or ())))})"


def _activity(pid: int, sizes: _Sizes) -> str:
    now = condition(pid, (), sizes.get(pid))
    state, private, resident = now["system_state"], now["private_bytes"], now["memory_bytes"]
    text = "using the CPU" if state == "R" else texts.SYSTEM_STATES.get(state, "gone")
    part = "" if private is None else f"{texts.in_mib(private)} private of "
    return text if resident is None else f"{text}, with {part}{texts.in_mib(resident)}"


def _no_stack(pid: int) -> str:
    wait = processes.waits_in(pid).strip("0")
    where = f" The kernel has it in {wait}." if wait else ""
    return f"    Its stack cannot be had without disturbing it.{where}"


def printable(line: str) -> str:
    """A dataset's text must not drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
