"""Every private name of `multiprocessing` that we use, and one of `threading`. Runs anywhere.

Any Python release may rename one. So `missing` probes them all before the first loader is patched,
and if one has gone, loaders stay stock with one warning. No other module spells such a name, except
that the table of patches lists the five that we replace.
"""

import importlib
import io
import multiprocessing.queues
import multiprocessing.reduction
import os
import re
import sys
import threading
import time
from contextlib import contextmanager
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any, Callable, Dict, Iterator, Optional, Sequence, Set, Tuple

from .frames import code_of
from .protocols import Duplicate

# By module or class, the attributes that it must have.
ATTRIBUTES = {
    "multiprocessing.pool": "ExceptionWithTraceback MaybeEncodingError",
    "multiprocessing.process": "AuthenticationString _children",
    "multiprocessing.queues": "_ForkingPickler",
    "multiprocessing.spawn": "get_preparation_data prepare",
    "multiprocessing.util": "Finalize _exit_function _finalizer_registry register_after_fork",
    "multiprocessing.util:Finalize": "still_active",
    "threading": "_active",
}
# These are instance attributes and strings, so the owner's code must mention them. Making an
# instance to look at would take a semaphore, or change the names of the program's processes.
MENTIONS = {
    "multiprocessing.process:BaseProcess": "_args _config _popen",
    "multiprocessing.queues:Queue": "_reader _thread _writer",
    "multiprocessing.spawn": "--multiprocessing-fork authkey pipe_handle sys_path",
    "multiprocessing.util:Finalize": "_args _weakref",
}
MENTIONS["multiprocessing.spawn"] += " init_main_from_name init_main_from_path"
if os.name == "posix":
    ATTRIBUTES["multiprocessing.forkserver"] = "ForkServer _forkserver connect_to_new_process"
    ATTRIBUTES["multiprocessing.popen_fork:Popen"] = "method poll terminate"
    ATTRIBUTES["multiprocessing.reduction"] = "DupFd"
    ATTRIBUTES["multiprocessing.util"] += " spawnv_passfds"
    MENTIONS["multiprocessing.forkserver:ForkServer"] = "_forkserver_alive_fd _preload_modules"
    MENTIONS["multiprocessing.popen_fork:Popen"] = "returncode sentinel"
    if sys.version_info >= (3, 7):
        MENTIONS["multiprocessing.forkserver:ForkServer"] += " _forkserver_pid"
        MENTIONS["multiprocessing.popen_fork:Popen"] += " finalizer"

_mp: Any = multiprocessing  # The type checker knows none of these names.


def missing() -> Optional[str]:
    """The first of those names that this Python lacks. This also imports each owner."""
    importlib.import_module("multiprocessing.synchronize")
    for table in (ATTRIBUTES, MENTIONS):
        for place, names in table.items():
            module, _, name = place.partition(":")
            owner: object = importlib.import_module(module)
            owner = getattr(owner, name, None) if name else owner
            known = set(dir(owner) if table is ATTRIBUTES else _mentioned(owner))
            for name in names.split():
                if name not in known:
                    return f"{name} in {place.replace(':', '.')}"
    return None


def _mentioned(owner: object) -> Iterator[object]:
    for namespace in getattr(owner, "__mro__", [owner]):
        for code in map(code_of, list(getattr(namespace, "__dict__", {}).values())):
            if code is not None:
                yield from (*code.co_names, *code.co_varnames, *map(str, code.co_consts))


def current_thread() -> Optional[threading.Thread]:
    """Unlike `threading.current_thread`, this takes no lock and registers no thread."""
    return vars(threading)["_active"].get(threading.get_ident())  # type: ignore[no-any-return]


# Queues and pickling.


def dumps(message: object, is_in_band: Optional[Callable[[Any], bool]] = None) -> memoryview:
    """From Python 3.8, that function can keep a buffer out of the pickle (PEP 574)."""
    # It is looked up where a queue looks for it, because programs put dill or cloudpickle there.
    pickler = _mp.queues._ForkingPickler
    homes = getattr(pickler, "__module__", ""), getattr(pickler.dumps, "__module__", "")
    if homes != ("multiprocessing.reduction",) * 2:
        return pickler.dumps(message)  # type: ignore[no-any-return]
    file, options = io.BytesIO(), (5, True, is_in_band)
    pickler(file, *(options if is_in_band and sys.version_info >= (3, 8) else ())).dump(message)
    # This makes no copy. Python's own `getbuffer` would keep the file, and from 3.13 the collector
    # prints a BufferError when it finds the two in a cycle.
    return memoryview(file.getvalue())


def loads(data: object) -> object:
    return _mp.queues._ForkingPickler.loads(data)


def duplicate(descriptor: int) -> Duplicate:
    return _mp.reduction.DupFd(descriptor)  # type: ignore[no-any-return]


def wrap_duplicate(wrap: Callable[[Callable[[int], object]], object]) -> None:
    _mp.reduction.DupFd = wrap(_mp.reduction.DupFd)


def wrap_pickler(wrap: Callable[[Callable[..., None]], object]) -> None:
    _mp.reduction.ForkingPickler.__init__ = wrap(_mp.reduction.ForkingPickler.__init__)


def pool_error(error: Exception) -> object:
    """What a `Pool`'s worker sends for this error."""
    try:
        _mp.reduction.ForkingPickler.dumps(error)
    except Exception as problem:
        return _mp.pool.MaybeEncodingError(problem, error)
    return _mp.pool.ExceptionWithTraceback(error, error.__traceback__)


def reader_of(queue: Any) -> connection.Connection:
    return queue._reader  # type: ignore[no-any-return]


def close_pipe(queue: Any) -> None:
    queue._reader.close()
    queue._writer.close()


def end_feeder(queue: Any) -> None:
    """End the thread that a queue starts when something is put on it, but wait only a second."""
    if getattr(queue, "_thread", None) is not None:  # A `SimpleQueue` has none.
        queue.close()
        queue._thread.join(1)


def unlink_semaphores(queues: Sequence[object]) -> None:
    """Remove the names of these queues' semaphores now, and not when the queues are freed."""
    parts = {id(part) for queue in queues for part in vars(queue).values()}
    kinds = _mp.synchronize.Lock, _mp.synchronize.Semaphore
    for finalizer in _mp.util._finalizer_registry.copy().values():
        reference = getattr(finalizer, "_weakref", None)
        owner = reference and reference()
        if id(owner) in parts and isinstance(owner, kinds):
            finalizer()


# Forks and exits.


def at_exit(callback: Callable[[], None], priority: int) -> Callable[[], bool]:
    """Unlike `atexit`, this also runs as a `Process` ends. Returns a test for "yet to run"."""
    hook = _mp.util.Finalize(None, callback, exitpriority=priority)
    return hook.still_active  # type: ignore[no-any-return]


def run_exit_hooks() -> None:
    _mp.util._exit_function()


def after_fork(callback: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)
    else:  # Python 3.6 tells us only of the forks that multiprocessing makes.
        _mp.util.register_after_fork(callback, lambda _: callback())


def forget_child(process: Optional[BaseProcess]) -> None:
    """Keep multiprocessing from terminating and joining this process at exit."""
    _mp.process._children.discard(process)


# Starting a process.


def set_arguments(process: BaseProcess, args: Tuple[object, ...]) -> None:
    vars(process)["_args"] = args


def has_started(process: BaseProcess) -> bool:
    return vars(process)["_popen"] is not None


class _Config(Dict[str, object]):
    """A daemonic process's settings. To the threads in `exempt`, it is not daemonic."""

    exempt: Set[Tuple[int, int]] = set()  # by pid and thread, as a forked child inherits this

    def get(self, key: str, default: object = None) -> object:
        is_exempt = key == "daemon" and (os.getpid(), threading.get_ident()) in self.exempt
        return False if is_exempt else super().get(key, default)


@contextmanager
def allowing_children() -> Iterator[None]:
    """Let this thread start a process even if this one is daemonic. Clearing the flag meanwhile
    would show to other threads, and two that did so at once would undo each other's change."""
    process: Any = multiprocessing.current_process()
    thread = os.getpid(), threading.get_ident()
    if process.daemon:
        process._config = _Config(process._config)
    try:
        _Config.exempt.add(thread)
        yield
    finally:
        _Config.exempt.discard(thread)


def pickles_as_usual(process: BaseProcess) -> bool:
    """False for a subclass, and if the program has put in dill or the like. Either may be able to
    pickle what we cannot."""
    parts = type(process), _mp.reduction.dump, _mp.reduction.ForkingPickler
    return all(getattr(each, "__module__", "").startswith("multiprocessing.") for each in parts)


def main_script() -> Optional[str]:
    """The file that a spawned process runs as its main module. A notebook and the prompt have none,
    and Python runs neither a package's `__main__` nor IPython's launcher again."""
    data = _mp.spawn.get_preparation_data("")
    path = data.get("init_main_from_path")
    if path is not None:
        return None if os.path.splitext(os.path.basename(path))[0] == "ipython" else str(path)
    is_run = data.get("init_main_from_name", "__main__").rpartition(".")[2] != "__main__"
    return getattr(sys.modules["__main__"], "__file__", "") if is_run else None


def mend_preparation(preparation: Dict[str, object]) -> None:
    """Take out of a new process's first message what would keep it from starting."""
    # In a process of Celery's the key has a class of billiard's, which only billiard can pickle.
    preparation["authkey"] = _mp.process.AuthenticationString(preparation["authkey"])
    # A script that was piped into Python has this for its path, which a worker would try to run.
    if os.path.basename(str(preparation.get("init_main_from_path"))) == "<stdin>":
        del preparation["init_main_from_path"]


def pickle_pipes(command: str) -> Optional[Sequence[int]]:
    """The descriptors from which a spawned process reads its pickle. None for other commands."""
    if "--multiprocessing-fork" not in command:
        return None
    return [int(n) for n in re.findall(r"pipe_handle=(\d+)", command)]


def restore_path(preparation: Dict[str, object]) -> Tuple[Callable[..., None], object]:
    """The function and argument that give a spawned process its parent's `sys.path`."""
    return _mp.spawn.prepare, {"sys_path": preparation["sys_path"]}


class ForkServer:
    """A fork server beside the one that multiprocessing keeps for the program."""

    def __init__(self) -> None:
        self._server = _mp.forkserver.ForkServer()

    @property
    def pid(self) -> int:
        return getattr(self._server, "_forkserver_pid", 0) or 0  # Early 3.6 releases lack it.

    def connect(self, last_module: str, *args: object, **kwargs: object) -> Tuple[int, int]:
        """Ask for a process. Returns the pipe of its status, and the pipe for its pickle."""
        programs = _mp.forkserver._forkserver._preload_modules
        self._server.set_forkserver_preload([*programs, last_module])
        return self._server.connect_to_new_process(*args, **kwargs)  # type: ignore[no-any-return]

    def close(self) -> None:
        os.close(self._server._forkserver_alive_fd)


class Popen:
    """Takes charge of a started process, so that the program and our thread may both wait for it.

    multiprocessing expects one thread to reap a child. If the program calls `join` or `is_alive`
    while the supervisor polls, the loser's `waitpid` fails, and it takes the process for alive for
    good. Our methods go on multiprocessing's own Popen, because its exit hook goes past the
    `Process`.
    """

    def __init__(self, process: BaseProcess, terminate: Callable[[], None]) -> None:
        self._process, self._popen = process, vars(process)["_popen"]
        self._parent, self._lock = os.getpid(), threading.RLock()
        self.pid = process.pid or 0
        self._is_status_lost = self.is_given_up = False
        self.sentinel: int = self._popen.sentinel
        vars(process).pop("_args", None)  # From 3.7, Python drops these itself.
        self._popen.terminate = terminate
        if os.name == "posix":
            self._popen.poll = self._poll
            self._close_parents_pipe()

    @property
    def exit_code(self) -> Optional[int]:
        return None if self._is_status_lost else self._popen.returncode

    def has_exited(self) -> bool:
        popen = self._popen
        # A fork server reaps its children itself, and always tells their status.
        if popen.poll() is None and os.name == "posix" and popen.method != "forkserver":
            try:
                os.kill(self.pid, 0)
            except OSError:
                if popen.poll() is None:
                    # psutil has reaped it, or SIGCHLD is ignored. Without a status, multiprocessing
                    # would signal that pid at exit, so say 0 as `subprocess` does.
                    self._is_status_lost, popen.returncode = True, 0
        return popen.returncode is not None

    def terminate(self) -> None:
        """multiprocessing's own method, which ours has replaced."""
        type(self._popen).terminate(self._popen)

    def give_up(self) -> None:
        """Nobody is to wait for it any longer."""
        self.is_given_up = True

    def close(self) -> None:
        """Take our methods off again, which breaks a reference cycle."""
        for name in ("poll", "terminate"):
            vars(self._popen).pop(name, None)
        if self._popen.returncode is not None:
            forget_child(self._process)  # Otherwise its pipes stay open until the next `start()`.

    def _poll(self, flag: int = getattr(os, "WNOHANG", 0)) -> Optional[int]:
        # As in multiprocessing, a forked child of the program's cannot wait for this process.
        while os.getpid() == self._parent:
            with self._lock:
                # A fork server's `poll` never returns while a program has frozen `time.monotonic`,
                # unless there is a status to read. A negative time-out needs no clock.
                is_served = self._popen.method == "forkserver" and self._popen.returncode is None
                if is_served and not connection.wait([self.sentinel], -1):
                    code: Optional[int] = None
                else:
                    code = type(self._popen).poll(self._popen, os.WNOHANG)
            if code is not None or flag == os.WNOHANG or self.is_given_up:
                return code
            if connection.wait([self.sentinel], 0.05):
                time.sleep(0.0005)  # The sentinel closes a moment before the exit is complete.
        return None

    def _close_parents_pipe(self) -> None:
        """From Python 3.8 each process has a pipe that only tells it of its parent's death.

        Our lifeline takes its place in the worker. Keeping both would cost a loader more
        descriptors than a job at its limit can spare.
        """
        finalizer = getattr(self._popen, "finalizer", None)
        held = getattr(finalizer, "_args", None) or ()
        if finalizer is not None and len(held) == 2 and self.sentinel in held:
            finalizer._args = (self.sentinel,)
            os.close(held[1 - held.index(self.sentinel)])
