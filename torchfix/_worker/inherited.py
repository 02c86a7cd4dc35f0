"""Two things that a forked worker inherits and must not share: garbage, and positions in files.

Runs on a worker's loading thread. Only the main process knows how things stood at the fork, so its
caller runs `forking` and `note_files`.
"""

import dis
import gc
import os
import stat
from _thread import get_ident
from contextlib import contextmanager, suppress
from functools import lru_cache
from types import CodeType
from typing import Iterator, List, Optional, Sequence

from .._base import processes, system
from .._base.frames import code_of, names_in
from .._channel.link import OpenFile
from .._contract import Config


def _obstacle(is_possible: bool, need: str) -> Optional[str]:
    """Why a fix does nothing on this system, or None if it works."""
    if not hasattr(os, "fork"):
        return "workers are never forked here, so they inherit nothing"
    return None if is_possible else need


# Garbage.
#
# Some of the objects that a worker inherits are dead, and the main process has yet to collect them.
# Their finalizers expect its GPU context and its threads, so in a worker they abort ("CUDA error:
# initialization error") or wait for ever. `gc.freeze` hides them from the worker's collector.
#
# But it hides them from `gc.get_objects` too, with which a `worker_init_fn` finds the generators to
# reseed, and from `gc.collect`. So the worker freezes only when that function has returned, and
# until then no pass starts by itself.
#
# A pass can also begin in a fork hook, before any code of ours runs in the worker. For that time
# the worker inherits a callback, which freezes first. Freezing or disabling in the main process
# would change when that one collects.
#
# With the GIL, `gc.freeze` only moves a list. Free-threaded Python sets a bit in each object, so
# each worker would at once copy the main process's heap: 50 MB for torch alone. Stock's workers do
# not, so there we leave the collector alone.


_threshold: Optional[int] = None  # the program's, while the collector is paused


def garbage_obstacle() -> Optional[str]:
    if system.IS_FREE_THREADED:
        return _obstacle(False, "on free-threaded Python, gc.freeze would copy the whole heap")
    return _obstacle(hasattr(gc, "freeze"), "it needs gc.freeze, which came with Python 3.7")


class _FreezeInChild:
    def __init__(self) -> None:
        self.pid, self.thread, self.has_frozen = os.getpid(), get_ident(), False

    def __call__(self, phase: str, info: object) -> None:
        if os.getpid() != self.pid and get_ident() == self.thread:  # Other threads may fork too.
            self.has_frozen = True
            gc.freeze()


@contextmanager
def forking(is_wanted: bool) -> Iterator[None]:
    """The main process forks a worker inside this block."""
    callback = _FreezeInChild()
    try:
        if is_wanted and not garbage_obstacle():
            gc.callbacks.append(callback)
        yield
    finally:
        with suppress(ValueError):
            gc.callbacks.remove(callback)


def pause_collector() -> None:
    """A worker calls this first. It does nothing unless `forking` has asked for it."""
    global _threshold
    ours = [each for each in gc.callbacks if type(each) is _FreezeInChild]
    if ours:
        # With `gc.disable`, we could not tell later whether `worker_init_fn` has called that too.
        _threshold = gc.get_threshold()[0]
        gc.set_threshold(0)
        gc.callbacks[:] = [each for each in gc.callbacks if each not in ours]
        if any(each.has_frozen for each in ours):
            gc.unfreeze()
        os.register_at_fork(after_in_child=freeze_garbage)  # That function may fork a helper.


def freeze_garbage() -> None:
    """A worker calls this when `worker_init_fn` has returned."""
    global _threshold
    if _threshold is not None:
        gc.freeze()
        gc.set_threshold(gc.get_threshold()[0] or _threshold)
        _threshold = None


# Positions in files.
#
# After a fork, the processes share one position in each open file. If two workers each `seek` and
# then `read`, one's seek can come between the other's two calls, and that one gets the wrong record
# with no error. `zipfile` notices, and raises BadZipFile. So a worker opens each read-only file
# again, by way of /proc, and puts that opening in the place of the inherited one.
#
# Some programs count on the shared position, and keep it:
#
# - A stream whose workers each read the next record splits its file between them. So does a map
#   dataset that ignores its index, which is how streams were written before torch 1.2.
# - With one worker, an epoch goes on where the last one has stopped.
# - Workers that write to a file must not overwrite each other.


_DESCRIPTORS = f"{processes.PROC}/self/fd"
_ARCHIVES = (".zip", ".npz")  # Their readers seek before each read, also in a stream.


def files_obstacle() -> Optional[str]:
    return _obstacle(os.path.isdir(_DESCRIPTORS), "it needs /proc, to open a file again")


def note_files(config: Config, dataset: object) -> List[OpenFile]:
    """The main process calls this. By the time that a worker runs, it may have read on."""
    files = _read_only_files() if config.fixes.file_positions and not files_obstacle() else []
    if files and (config.is_stream or config.size < 2 or _reads_in_turn(dataset)):
        return [file for file in files if file.path.lower().endswith(_ARCHIVES)]
    return files


def _read_only_files() -> List[OpenFile]:
    import fcntl  # Windows lacks it.

    files = []
    for number in map(int, processes.listdir(_DESCRIPTORS)):
        with suppress(OSError):  # Another thread may have closed it.
            flags = fcntl.fcntl(number, fcntl.F_GETFL)
            if number <= 2 or flags & os.O_ACCMODE != os.O_RDONLY:
                continue
            facts = os.fstat(number)
            if not stat.S_ISREG(facts.st_mode):
                continue
            # An exclusive `flock` belongs to the opening. A worker that takes it again gets it at
            # once on stock, and with an opening of its own would wait for ever.
            info = processes.read(f"{_DESCRIPTORS}info/{number}")
            if "WRITE" not in info:
                path = os.readlink(f"{_DESCRIPTORS}/{number}").replace(" (deleted)", "")
                position = os.lseek(number, 0, os.SEEK_CUR)
                # gVisor lists neither positions nor locks there.
                files.append(OpenFile(number, path, flags, position, facts, "pos:" not in info))
    return files


def _reads_in_turn(dataset: object) -> bool:
    """Whether it is a stream in all but name, or wraps one as `Subset` and `ConcatDataset` do."""
    datasets, seen = [dataset], set()
    for each in datasets:
        if _ignores_index(code_of(getattr(type(each), "__getitem__", None))):
            return True
        with suppress(AttributeError):
            held = object.__getattribute__(each, "__dict__")  # This runs no code of the dataset's.
            parts = held["datasets"] if type(held.get("datasets")) in (list, tuple) else ()
            datasets += [held.get("dataset"), *parts] if id(each) not in seen else ()
            seen.add(id(each))
    return False


@lru_cache(maxsize=64)
def _ignores_index(code: Optional[CodeType]) -> bool:
    """For a `__getitem__`. One that seeks is picking a record at random."""
    if code is None or code.co_argcount < 2 or "seek" in names_in(code):
        return False
    # From Python 3.13, one instruction can name two variables.
    steps = (each for each in dis.get_instructions(code) if each.opname != "DELETE_FAST")
    used = (each.argval for each in steps if each.opcode in (*dis.haslocal, *dis.hasfree))
    names = [name for each in used for name in (each if type(each) is tuple else [each])]
    return code.co_varnames[1] not in names


def reopen_files(files: Sequence[OpenFile]) -> None:
    """The worker calls this. A file that cannot be opened again stays as it is."""
    for file in files:
        with suppress(OSError):
            if os.path.samestat(os.fstat(file.descriptor), file.facts):
                own = os.open(f"{_DESCRIPTORS}/{file.descriptor}", file.flags & ~os.O_NOFOLLOW)
                try:
                    if file.may_be_locked:
                        _refuse_if_locked(own)
                    # A buffered file goes on from the position at which it has left the descriptor.
                    os.lseek(own, file.position, os.SEEK_SET)
                    os.dup2(own, file.descriptor, os.get_inheritable(file.descriptor))
                finally:
                    os.close(own)


def _refuse_if_locked(own: int) -> None:
    """Try for the `flock` that /proc could not tell of. The main process cannot do this itself:
    closing a second opening would drop its POSIX locks on that file."""
    import fcntl

    fcntl.flock(own, fcntl.LOCK_SH | fcntl.LOCK_NB)
    fcntl.flock(own, fcntl.LOCK_UN)
