"""Start one worker, so that no signal reaches it before its handlers do."""

import multiprocessing.spawn
import os
import pickle
import re
import sys
import time
from contextlib import contextmanager, suppress
from typing import Any, Callable, Dict, Iterator, Optional, Sequence, Tuple

from .._base import board, clock, processes, shield, signals
from . import deaths, roster, worker
from .child import Child
from .crew import Crew, Ended
from .fork_alarm import Alarm

_TO_EXIT = 5.0
METHODS = ("fork", "spawn", "forkserver")
_servers: Dict[int, Any] = {}  # by the pid that owns it


class _Launch:
    def __init__(self, child: Optional[Child], follows: bool) -> None:
        self.child, self.follows = child, follows
        self.pid = 0  # known before `start()` returns, under spawn
        self.status = -1  # a copy of the pipe on which a fork server tells the pid


@contextmanager
def starting(child: Optional[Child] = None, follows: bool = True) -> Iterator[_Launch]:
    """Mark this thread's calls into multiprocessing as ours. A first lock starts its tracker."""
    outer, roster.local.launch = roster.local.launch, _Launch(child, follows)
    try:
        yield roster.local.launch
    finally:
        roster.local.launch = outer


def start(crew: Crew, child: Child, by_setting: bool, alarm: Optional[Alarm]) -> None:
    """Takes the place of `Process.start`. There is an alarm if that forks."""
    process, follows = child.process, "worker" in crew.fixes
    del process.start
    crew.wait(lambda seconds: True, None)  # a Ctrl-C need not wait for the remaining workers
    default_unset = multiprocessing.get_start_method(allow_none=True) is None
    crew.starting = child.number
    with starting(child, follows) as launch:
        try:
            if alarm is not None:
                _fork(crew, child, follows, alarm)
            else:
                process.start()
        except (ConnectionError, EOFError):
            if not launch.pid and launch.status == -1:  # no process is involved yet
                raise
            _note_death(crew, child, launch)
            crew.release(deaths.explain(crew, child))
            raise Ended from None
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            if by_setting and crew.method != "fork":
                _blame_setting(error, crew.method)
            raise
        finally:
            crew.starting = None
            if process._popen is not None:
                if follows and crew.method == "forkserver":  # it may import for seconds
                    processes.kill_on_hangup(child.far_lifeline, process.pid)
                child.adopt()
                if crew.method != "fork":  # or else the keeper is parked
                    crew.wake_keeper()
            else:
                _abort(launch)
            if launch.status >= 0:
                os.close(launch.status)
            if by_setting and default_unset:  # spawn fixes the default as a side effect
                multiprocessing.set_start_method(None, force=True)


def _fork(crew: Crew, child: Child, follows: bool, alarm: Alarm) -> None:
    crew.keeper.park()
    for other in list(roster.crews):
        # A starting pin thread holds locks that the child would inherit (pytorch #130610).
        pinned = other.pinned
        if other is not crew and other.pin_thread is not None and pinned is not None:
            while not pinned.settled.wait(0.025):
                crew.wait(lambda seconds: True, None)
    # A signal with its default action stays open, so that `kill` still ends a hang in fork.
    handled = [s for s in signals.GROUP if follows and not signals.has_default_action(s)]
    with signals.blocked(handled):
        alarm.call(child.number, child.process.start)


def wait_until_guarded(crew: Crew) -> None:
    """The program may set a handler next, and a worker that has not run yet would miss that."""
    deadline = clock.now() + shield.PATIENCE / 2
    while crew.method == "fork" and clock.now() < deadline and crew.released_at is None:
        if all(child.row[board.STATE] for child in crew.children):
            return
        time.sleep(0.0001)


def _blame_setting(error: BaseException, method: str) -> None:
    note = (
        f"TORCHFIX_START_METHOD={method} is why this had to be pickled. Make the dataset, "
        "collate_fn and worker_init_fn picklable (no lambdas, local classes, locks or open "
        "files), or unset TORCHFIX_START_METHOD."
    )
    error.args = (f"{error}\n{note}",)


def _note_death(crew: Crew, child: Child, launch: _Launch) -> None:
    """A starting worker has hung up. Let it print its error, and learn how it ended."""

    def read_status() -> Optional[int]:
        has_come = processes.readable([launch.status], _TO_EXIT)
        word = os.read(launch.status, 8) if has_come else b""
        return int.from_bytes(word, sys.byteorder, signed=True) if word else None

    child.gone = True
    status = launch.status
    if status >= 0:  # a fork server tells the pid, and then the exit code
        child.pid, child.exit_code = read_status() or 0, read_status()
        launch.pid = child.pid if child.exit_code is None else 0
        os.close(status)
    launch.status = -1
    if child.pid:
        return
    if status != -1:  # the server has died, as Python 3.14's does of a script with no guard
        launch.pid = _forget_server()
    child.pid, deadline = launch.pid, clock.now() + _TO_EXIT
    with suppress(ChildProcessError):  # as SIGCHLD is ignored
        while launch.pid and clock.now() < deadline:
            pid, status = os.waitpid(launch.pid, os.WNOHANG)
            if pid:
                launch.pid, by_signal = 0, os.WIFSIGNALED(status)
                child.exit_code = -os.WTERMSIG(status) if by_signal else os.WEXITSTATUS(status)
            time.sleep(0.005)


def _forget_server() -> int:
    """Gives its pid, where Python keeps that."""
    server = _servers.pop(os.getpid())
    os.close(server._forkserver_alive_fd)
    return getattr(server, "_forkserver_pid", 0)


def _abort(launch: _Launch) -> None:
    """End a process whose `start()` was cut short, before it fails on its half of a pickle."""
    server = _servers.get(os.getpid())
    if launch.status >= 0 and processes.readable([launch.status], 0.1):
        launch.pid = int.from_bytes(os.read(launch.status, 8), sys.byteorder)
    elif launch.status != -1 and server and getattr(server, "_forkserver_pid", None):
        serving = (c for w in roster.crews if w.method == "forkserver" for c in w.children)
        if not any(child.pid and not child.gone for child in serving):
            launch.pid = _forget_server()  # it is still importing
    if launch.pid:
        processes.kill_trees([launch.pid])
        with suppress(OSError):
            os.waitpid(launch.pid, 0)


def spawn(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `util.spawnv_passfds`, which starts workers, fork servers and resource trackers.

    They inherit the blocked signals. Blocking around all of `start()` would not do: it can wait for
    seconds on the new interpreter, and must hear a Ctrl-C meanwhile.
    """
    launch = roster.local.launch
    if launch is None:
        return wrapped(*args, **kwargs)
    with signals.blocked(signals.GROUP if launch.follows else ()):
        pid = wrapped(*args, **kwargs)
    if launch.child is not None and "--multiprocessing-fork" in args[1]:
        launch.pid = pid
        if launch.follows:
            processes.kill_on_hangup(launch.child.far_lifeline, pid)
        _stop_reading(args[1])
    return pid


def _stop_reading(command: Sequence[object]) -> None:
    """Python keeps its own read end of the pipe while it writes the worker's pickle to it. So the
    write never ends if the worker dies first. Python closes that number later, so keep it taken."""
    for number in re.findall(r"pipe_handle=(\d+)", " ".join(map(str, command))):
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, int(number), inheritable=False)
        os.close(nothing)


def prepare(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `spawn.get_preparation_data`, whose result a new worker unpickles before all else."""
    data, launch = wrapped(*args, **kwargs), roster.local.launch
    if launch is not None and launch.child is not None and launch.follows:
        data["torchfix"] = [
            _Call(multiprocessing.spawn.prepare, {"sys_path": data["sys_path"]}),  # to find us
            _Call(worker.before_import, signals.unblocked(signals.GROUP)),
        ]
    return data


class _Call:
    """Unpickling this makes the call."""

    def __init__(self, function: Callable[..., None], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> Tuple[Any, ...]:
        return self._call


def connect_to_server(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `forkserver.connect_to_new_process`, to give workers a fork server of their own.

    The shared one dies of a group's SIGTERM, and its workers with it. We cannot block signals in
    that one, because the program's other processes would inherit the mask.
    """
    launch = roster.local.launch
    if launch is None or not launch.follows:
        return wrapped(*args, **kwargs)
    from multiprocessing import forkserver

    server = _servers.setdefault(os.getpid(), forkserver.ForkServer())
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    launch.status = -2  # connecting
    status, data = server.connect_to_new_process(*args, **kwargs)
    launch.status = os.dup(status)
    return status, data
