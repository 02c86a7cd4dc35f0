"""Our hooks inside multiprocessing's start of a new interpreter, under spawn and forkserver.

Runs on the caller. Each hook acts only during that thread's `Launch`, so the program's own
processes start as they always did.

`Process.start()` is one call that starts an interpreter and then writes it a pickle, and the write
can wait for seconds. We have to act in between: to block the job's signals for the new process
alone, to tie its life to ours, and to learn its pid in case it dies or a Ctrl-C comes before
`start()` returns.
"""

import os
import sys
import threading
from typing import Any, Dict, List, Optional, Sequence, Tuple

from .._base import frames, processes, signals, stdlib, system
from .._base.settings import DEFAULT_GRACE
from .._channel.link import Link
from .._channel.pickling import OnUnpickle
from .._contract import wrapper
from .._group.group import WorkerHandle
from .._worker import handlers, main
from . import stopping

_TO_EXIT = DEFAULT_GRACE  # the time for a worker that has failed to print its error and exit
_PRELOADED = f"{__name__.partition('.')[0]}._adapters.preloaded"
_servers: Dict[int, stdlib.ForkServer] = {}  # by the pid that owns it


class Launch:
    """A `with` block in which this thread's calls into multiprocessing are made for us.

    One without a worker is for making a queue or an event, which may start the resource tracker.
    """

    def __init__(
        self,
        worker: Optional[WorkerHandle] = None,
        unsent: Optional[List[Link]] = None,
        blocks_signals: bool = True,
    ) -> None:
        self.worker, self.unsent, self.blocks_signals = worker, unsent or [], blocks_signals
        self.link = unsent[0] if unsent else None
        self.pid = 0  # Under spawn, this is known before `start()` returns.
        self.uses_server = False
        self.status_pipe: Optional[int] = None  # on which a fork server tells the pid and exit code
        self.parent, self._outer = os.getpid(), _local.launch

    def __enter__(self) -> "Launch":
        _local.launch = self
        return self

    def __exit__(self, *exception: object) -> None:
        _local.launch = self._outer
        if self.status_pipe is not None:
            os.close(self.status_pipe)

    @property
    def has_begun(self) -> bool:
        return bool(self.pid) or self.uses_server

    def note_spawned(self, pid: int, command: str) -> None:
        pipes = stdlib.pickle_pipes(command)
        if self.worker is not None and pipes is not None:
            self.pid = pid
            if self.blocks_signals:
                system.kill_with_parent(pid, self.worker.far_lifeline)
            for pipe in pipes:
                system.release_pickle_pipe(pid, pipe)

    def await_death(self) -> Tuple[int, Optional[int]]:
        """The starting worker has hung up. Let it print its error, and give its pid and code."""
        if self.uses_server:
            pid, code = self._read_status(_TO_EXIT), self._read_status(_TO_EXIT)
            self.uses_server = False
            if pid:
                self.pid = pid if code is None else 0
                return pid, code
            self.pid = _forget_server()  # Python 3.14's server dies of a script with no guard.
        pid = self.pid
        code = system.wait_for(pid, _TO_EXIT) if pid else None
        self.pid = pid if code is None else 0
        return pid, code

    def abort(self) -> None:
        """End a process whose `start()` was cut short, before it fails on its half of a pickle."""
        if self.uses_server:
            pid, server = self._read_status(0.1), _servers.get(os.getpid())
            users = (group for group in stopping.groups() if group.config.method == "forkserver")
            if pid:
                self.pid = pid
            elif server and server.pid and not any(group.live_workers() for group in users):
                self.pid = _forget_server()  # The server itself is still importing.
        if self.pid:
            processes.kill_trees([self.pid])
            system.wait_for(self.pid, _TO_EXIT)

    def _read_status(self, seconds: float) -> Optional[int]:
        """A fork server writes a worker's pid to this pipe, and later its exit code, in 8 bytes
        each."""
        pipe = self.status_pipe
        word = os.read(pipe, 8) if pipe is not None and system.readable([pipe], seconds) else b""
        return int.from_bytes(word, sys.byteorder, signed=True) if word else None


class _Local(threading.local):
    launch: Optional[Launch] = None


_local = _Local()


def _forget_server() -> int:
    server = _servers.pop(os.getpid())
    server.close()
    return server.pid


def _current() -> Optional[Launch]:
    """A forked worker never leaves the `with` block in which it was forked."""
    launch = _local.launch
    return launch if launch is not None and launch.parent == os.getpid() else None


@wrapper
def spawn(wrapped: Any, instance: object, args: Sequence[Any], kwargs: Dict[str, Any]) -> object:
    """Wraps what starts a new interpreter: a worker, a fork server or a resource tracker.

    Those inherit the blocked signals. We cannot block around all of `start()`, which may wait for
    seconds on the new interpreter and must hear a Ctrl-C meanwhile.
    """
    launch = _current()
    if launch is None:
        return wrapped(*args, **kwargs)
    if launch.uses_server and launch.link is not None:
        args = (args[0], [_with_handlers(word, launch.link) for word in args[1]], *args[2:])
    with signals.blocked(system.GROUP if launch.blocks_signals else ()):
        pid = wrapped(*args, **kwargs)
    launch.note_spawned(pid, " ".join(map(str, args[1])))
    return pid


def _with_handlers(word: str, link: Link) -> str:
    """Have a fork server trade the blocked signals for our handlers while it imports the program.

    A helper process that a module starts would inherit the mask, and could not be terminated.
    `_adapters/preloaded.py` blocks them again. A frozen program knows this command by its text.
    """
    if "multiprocessing.forkserver import" not in str(word) or getattr(sys, "frozen", False):
        return word
    return (
        f"import sys; sys.path.append({os.path.dirname(frames.ROOT)!a}); "
        f"from {handlers.__name__} import install; sys.path.pop(); "
        f"install({list(link.spared)}, {list(link.unblock)}); {word}"
    )


@wrapper
def create(wrapped: Any, instance: object, args: Sequence[Any], kwargs: Dict[str, Any]) -> object:
    """The same on Windows, which has no way to block a signal."""
    launch, made = _current(), wrapped(*args, **kwargs)
    if launch is not None:
        launch.note_spawned(made[2], str(args[1]))
    return made


@wrapper
def prepare(wrapped: Any, instance: object, args: Sequence[Any], kwargs: Dict[str, Any]) -> object:
    """Wraps what makes the data that a new worker unpickles before anything else."""
    data, launch = wrapped(*args, **kwargs), _current()
    if launch is not None:
        stdlib.mend_preparation(data)
    if launch is not None and launch.unsent:
        data["torchfix"] = [
            OnUnpickle(*stdlib.restore_path(data)),  # Without the path, it might not find us.
            OnUnpickle(main.before_import, launch.unsent.pop()),
        ]
    return data


@wrapper
def connect(wrapped: Any, instance: object, args: Sequence[Any], kwargs: Dict[str, Any]) -> object:
    """Wraps the request to the fork server, to give workers a server of their own.

    The shared one dies of a SIGTERM to the job, and its workers with it. We cannot block signals in
    that one, because the program's other processes would inherit the mask.
    """
    launch = _current()
    if launch is None or not launch.blocks_signals:
        return wrapped(*args, **kwargs)
    server = _servers.setdefault(os.getpid(), stdlib.ForkServer())
    launch.uses_server = True
    status_pipe, pickle_pipe = server.connect(_PRELOADED, *args, **kwargs)
    launch.status_pipe = os.dup(status_pipe)
    return status_pipe, pickle_pipe
