"""Every name that torchfix replaces, and the code that applies and undoes those patches.

Runs under the gate's lock, on the thread that imports a framework or starts a loader.

To audit what torchfix does to a process, read `ROWS` and follow each to its code. A test compares
whole namespaces before and after, so no patch can be missing here.

A name is relative to the framework's dataloader module, unless it begins with a module and a colon.
A word in braces is an attribute of the framework's `Layout`. A row does not apply where that is
None, or where the framework lacks the name.

Some changes replace no name:

- Signal handlers and wake-up descriptors: see `_group/deferral.py`, `_group/received.py` and
  `_worker/handlers.py`.
- The pipe that tells a worker of its parent's death is closed, and our lifeline takes its place. On
  Windows, this process gets a job object instead.
- torch's exit hooks for persistent workers are dropped, as ours ends them. On torch 1.11 an exit
  hook empties its cache of shared tensors.
- During a fork, `gc.callbacks` has one of ours, and the thread has a profile function of ours
  unless it has one of the program's.
- If Dynamo is imported, our code is marked for it to skip.
"""

import os
import sys
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple

from .._base.frames import resolve
from .._contract import Layout, Site

# When a row is applied. `disable()` undoes those of the first three.
IMPORT = "import"  # when the framework is imported
LOAD = "load"  # at the first loader with workers
EACH = "each"  # at each loader with workers
INSTANCE = "instance"  # on the objects that an iterator makes
WORKER = "worker"  # in a worker alone


class Row(NamedTuple):
    when: str
    name: str  # or several, with spaces between them
    # This function makes the replacement from a `Site`, or gives None to leave the name alone.
    # For the last two kinds of row, it puts the replacement in itself.
    made_by: str
    only: str = ""  # an `os.name`, a `sys.platform`, or how the name of the layout begins


_TYPES = "Byte Char Short Int Long Half Float Double"
_OPEN_BY_NAME = " ".join(f"torch:{each}Storage._new_shared_filename" for each in _TYPES.split())

ROWS = (
    # The gate. It runs the constructor of a loader with workers with a context of ours.
    Row(IMPORT, "{patched_class}.__init__", "_patching.gate:gate"),
    # Skips the finalizer if the constructor was interrupted before it got going.
    Row(IMPORT, "{patched_class}.__del__", "_patching.gate:finalizer"),
    # Defers signal handlers, and keeps a batch that an interrupt has held up.
    Row(LOAD, "{iterator}.__next__", "_caller.calls:next_batch"),
    # A second name for `__next__`, until torch 1.12.
    Row(LOAD, "{iterator}.next", "_caller.calls:next_batch"),
    # Defers signal handlers, and gives a persistent loader new workers if its own have gone.
    Row(LOAD, "{iterator}.{reset}", "_caller.calls:reset"),
    # Ends all workers at once.
    Row(LOAD, "{iterator}.{shutdown}", "_caller.calls:shutdown"),
    # Ends the workers without swallowing a Ctrl-C.
    Row(LOAD, "{iterator}.__del__", "_caller.stopping:Finalizer"),
    # A new name, for the finalizer that was there.
    Row(LOAD, "{iterator}._torchfix_del", "_caller.stopping:default_finalizer"),
    # Remembers the checkpoint from before each batch, and counts lost ones.
    Row(LOAD, "{iterator}._next_data", "_adapters.torchdata:next_data", only="torchdata"),
    # Leaves out a batch that an interrupt has held up, and refuses a wrong checkpoint.
    Row(LOAD, "{iterator}.state_dict", "_adapters.torchdata:state_dict", only="torchdata"),
    # Hands our context to releases whose loader takes none.
    Row(LOAD, "{context_global}", "_caller.construction:multiprocessing_proxy"),
    # Keeps our workers from the SIGCHLD handler, which is still installed.
    Row(LOAD, "{register_pids}", "_caller.construction:register_pids"),
    # Makes the queue with our context.
    Row(LOAD, "Queue.__init__", "_adapters.mxnet.workers:queue_init", only="mxnet-1.3"),
    # Makes the queue with our context.
    Row(LOAD, "SimpleQueue.__init__", "_adapters.mxnet.workers:queue_init", only="mxnet-1.3"),
    # Keeps the constructor from ignoring SIGINT.
    Row(LOAD, "signal", "_adapters.mxnet.workers:signal_module", only="mxnet-1.6"),
    # Keeps our descriptor in place while a loader has workers, and shows the program its own.
    Row(LOAD, "signal:set_wakeup_fd", "_group.received:wrap_set_wakeup_fd"),
    # Starts a worker with the job's signals blocked. Its pickle's write fails if it dies.
    Row(LOAD, "multiprocessing.util:spawnv_passfds", "_caller.spawning:spawn", only="posix"),
    # Ties a worker's life to this process's. Its pickle's write ends if it dies.
    Row(LOAD, "_winapi:CreateProcess", "_caller.spawning:create", only="nt"),
    # Has that worker install our handlers, and unblock them, before it imports the program.
    Row(LOAD, "multiprocessing.spawn:get_preparation_data", "_caller.spawning:prepare"),
    # Gives workers a fork server that survives the job's signals.
    Row(
        LOAD,
        "multiprocessing.forkserver:connect_to_new_process",
        "_caller.spawning:connect",
        only="posix",
    ),
    # Collects the descriptors of a task or a batch. A spawned worker gets it too.
    Row(LOAD, "multiprocessing.reduction:DupFd", "_channel.pickling:wrap_duplicate", only="linux"),
    # Adds our reducers while we pickle. A spawned worker gets it too.
    Row(
        LOAD, "multiprocessing.reduction:ForkingPickler.__init__", "_channel.pickling:wrap_pickler"
    ),
    # Holds signals back while it waits for torch_shm_manager.
    *(
        Row(LOAD, _OPEN_BY_NAME, "_adapters.torch.storages:guard_opening", only=layout)
        for layout in ("torch-0.4", "torch-1.0")
    ),
    # Gives the loop our queues. If the program has replaced it, that is wrapped in turn.
    Row(EACH, "{pin_loop}", "_caller.pin:loop"),
    # Each queue of tasks writes to its worker's channel.
    Row(INSTANCE, "put get qsize empty close join_thread", "_caller.queues:TaskQueue"),
    # The queue of results reads the channels.
    Row(INSTANCE, "put get qsize empty _reader.poll", "_caller.queues:ResultQueue"),
    # The queue that the iterator reads has a dead worker replaced.
    Row(INSTANCE, "get", "_caller.replacement:Replacer"),
    # The done event needs no lock.
    Row(INSTANCE, "set is_set wait", "_caller.queues:Done"),
    # Each process starts with signals blocked.
    Row(INSTANCE, "start", "_caller.launch:Launcher"),
    # The program and the supervisor can both wait for a process, and `terminate` ends it.
    Row(INSTANCE, "_popen.poll _popen.terminate", "_base.stdlib:Popen"),
    # A daemonic process can start a worker, and still says that it is daemonic.
    Row(INSTANCE, "current_process()._config", "_base.stdlib:allowing_children"),
    # Lets the dataset start a process, which dies with the worker.
    Row(WORKER, "multiprocessing.process:BaseProcess.start", "_worker.children:allow"),
    # Notes that the dataset has a handler of its own for a signal.
    Row(WORKER, "_signal:signal", "_worker.handlers:install"),
    # Gives a dataset's forked child stock's handlers. From Python 3.7 a fork hook does that.
    Row(WORKER, "os:fork", "_base.signals:at_fork"),
    # A dataset's wait on a pipe goes on after a Ctrl-C.
    Row(WORKER, "_winapi:WaitForMultipleObjects", "_base.system:restart_calls", only="nt"),
    # Asks for another try if the worker was told to unwind inside a callback.
    Row(WORKER, "sys:unraisablehook", "_worker.handlers:take_over"),
    # torch's native handlers go in once, before ours.
    Row(WORKER, "_set_worker_signal_handlers", "_worker.handlers:take_over"),
    # Stop at a sample's end, at any depth.
    Row(WORKER, "Subset.__getitems__ StackDataset.__getitems__", "_worker.loop:watch_loops"),
    # Gives a collate function a segment for a large batch, and private memory for any other.
    Row(WORKER, "torch.storage:_StorageBase._new_shared", "_adapters.torch.transfer:Allocator"),
    # Hold signals back while they wait for torch_shm_manager, before torch 1.1.
    Row(
        WORKER,
        "Storage._share_filename_ Storage._new_using_filename",
        "_adapters.torch.storages:guard_making",
    ),
)


_PACKAGE = __name__.partition(".")[0]
applied: List[Tuple[Row, Site, object]] = []  # each with its replacement, oldest first


def apply(when: str, layout: Layout, module: ModuleType) -> None:
    made = []
    for row, name in _rows(when, layout):
        place, _, dotted = name.rpartition(":")
        site = Site(layout, *resolve(_module(place) if place else module, dotted))
        # torchdata shares some names with torch.
        if when == EACH or not any(r is row and s.owner is site.owner for r, s, _ in applied):
            made.append((row, site, _make(row, site)))
    # All are made before any is applied, so that a failure leaves nothing half patched.
    for row, site, ours in made:
        if ours is not None:
            applied.append((row, site, ours))
            setattr(site.owner, site.name, ours)


def undo() -> None:
    while applied:
        _, site, ours = applied.pop()
        # If someone has patched over us, ours stays under theirs and passes calls through.
        if vars(site.owner).get(site.name) is ours:
            if site.original is None:
                delattr(site.owner, site.name)
            else:
                setattr(site.owner, site.name, site.original)


def methods_for(layout: Layout, subclass: type) -> Dict[str, object]:
    """The iterator's rows, made for a subclass of the framework's class."""
    rows = (each for each in _rows(LOAD, layout) if each[0].name.startswith("{iterator}."))
    sites = ((row, Site(layout, subclass, name.partition(".")[2])) for row, name in rows)
    made = {site.name: _make(row, site) for row, site in sites}
    return {name: ours for name, ours in made.items() if ours is not None}


@lru_cache(maxsize=None)  # A program's tests may later take our modules out of `sys.modules`.
def maker(row: Row) -> Callable[[Site], object]:
    module, _, name = row.made_by.partition(":")
    make: Callable[[Site], object] = getattr(_module(f"{_PACKAGE}.{module}"), name)
    return make


def _rows(when: str, layout: Layout) -> Iterator[Tuple[Row, str]]:
    for row in ROWS:
        is_meant = layout.name.startswith(row.only) or row.only in (os.name, sys.platform)
        if row.when == when and is_meant:
            for name in row.name.split():
                parts = [_fill(part, layout) for part in name.split(".")]
                if all(parts):
                    yield row, ".".join(filter(None, parts))


def _fill(part: str, layout: Layout) -> Optional[str]:
    return getattr(layout, part.strip("{}")) if part.startswith("{") else part


def _make(row: Row, site: Site) -> object:
    is_there = hasattr(site.owner, site.name) or site.name.startswith("_torchfix")
    return maker(row)(site) if is_there else None


def _module(name: str) -> ModuleType:
    return sys.modules.get(name) or import_module(name)  # The latter can swallow a Ctrl-C.
