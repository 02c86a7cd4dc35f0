"""A worker's signal handlers. They spare it from the job's signals, and from no other.

Runs on a worker's loading thread, and in the fork server while that imports the program.

A terminal or a scheduler signals every process at once. A worker that dies of that takes the loader
down while the program's handler is still saving a checkpoint. The usual cure is to ignore the
signals in `worker_init_fn`, but then nothing can end a worker, and its subprocesses inherit that.

A worker cannot tell the job's signal from one that is meant for it alone. So our handler asks the
main process (`_supervisor/signal_reports.py`), and waits for the verdict. The sample stands still
meanwhile, so no batch leaves, and an exception comes from the line where it would on stock.

Everything else stays as on stock: a handler that the dataset installs, and the signal set-up of a
process that it starts.

What still fails: in `take_over`, torch's own SIGTERM handler is in place for a few lines, with that
signal blocked. If the worker was not forked and an import has started a thread, a SIGTERM can reach
that thread just then, and end the worker as on stock.
"""

import _signal
import atexit
import ctypes
import dis
import gc
import importlib
import inspect
import os
import signal
import struct
import sys
import threading
from contextlib import suppress
from functools import partial, wraps
from types import FrameType, FunctionType, ModuleType
from typing import Callable, Dict, List, Optional, Sequence, Tuple

from .._base import frames, signals, stdlib, system
from .._base.frames import code_of, names_in
from .._base.signals import Handler
from .._channel.link import Link
from .._channel.status import ASKING, Order, State, Status, Whose

_link: Optional[Link] = None
_status = Status()  # It is private and all zeros until there is a link.
_pid = 0
_dataset: object = None  # while the loop runs
_may_unwind = True
_replaced: Dict[int, Tuple[Optional[Handler], signals.Action]] = {}  # stock's, in Python and in C
_forking = threading.local()
_set_handler = _signal.signal


class WorkerExit(KeyboardInterrupt):
    """Unwinds a worker. torch's loop returns on it, and datasets clean up as for a Ctrl-C."""


def install(spared: Sequence[int], unblock: Sequence[int]) -> None:
    """Put our handlers in, and unblock what the main process has blocked to start this process.

    A spawned worker or a fork server does this before it imports the program, whose subprocesses
    would otherwise inherit the blocked signals.
    """
    global _pid
    if not _pid:
        signals.at_fork(_before_fork, _after_fork, _restore)
        atexit.register(_before_finalization)
        _signal.signal = _note_handler
    _pid = os.getpid()
    for signum in spared:
        if _is_plain(signum) or signum == signal.SIGTERM:  # Stock replaces any handler for SIGTERM.
            _replace(signum, _on_group_signal)
    system.sigmask(unblock, block=False)


def prepare_fork_server() -> None:
    """A fork server blocks the job's signals again, for itself and for each worker's start."""
    system.sigmask(system.GROUP, block=True)
    _restore()


def connect(link: Link, status: Status) -> None:
    """From here on signals are reported, and a handler that is installed is the dataset's."""
    global _link, _status
    _link, _status = link, status
    if link.config.fixes.worker:
        signals.set_wakeup_fd(link.control.fileno())  # This replaces asyncio's inherited one too.
        install(link.spared, link.unblock)


def take_over(link: Link, dataset: object) -> None:
    """Install the framework's handlers now and never again, so that `worker_init_fn`'s win."""
    global _pid, _dataset
    _pid, _dataset = os.getpid(), dataset
    if link.config.layout.native_handlers:
        module, name = link.config.layout.native_handlers
        is_ours = signal.SIGTERM in link.spared
        # Until our handler is back, torch's would end the worker on a SIGTERM to the job.
        with signals.blocked([signal.SIGTERM] if is_ours else ()):
            getattr(importlib.import_module(module), name)()
            if is_ours:
                _replace(signal.SIGTERM, _on_group_signal)
        setattr(sys.modules[module], name, lambda: None)
    if _is_plain(system.WAKE_SIGNAL):
        _replace(system.WAKE_SIGNAL, _on_wake)
    if hasattr(sys, "unraisablehook"):
        sys.unraisablehook = partial(_on_unraisable, sys.unraisablehook)


def wake_main_thread(main: int) -> None:
    """From another thread: make the main one read its order, unless the dataset has that signal."""
    if _signal.getsignal(system.WAKE_SIGNAL) is _on_wake:
        system.send_to_thread(main, system.WAKE_SIGNAL)


def stop_unwinding() -> None:
    """The loop is over, and a `WorkerExit` would now land in the worker's exit hooks."""
    global _may_unwind, _dataset
    _may_unwind, _dataset = False, None


def _replace(signum: int, ours: Handler) -> None:
    action = signals.get_action(signum)
    handler = _set_handler(signum, ours)
    if handler is not ours:
        _replaced[signum] = handler if callable(handler) else None, action
    elif action[signals.HANDLER] != signals.get_action(signum)[signals.HANDLER]:
        # A native handler had gone in front of ours.
        _replaced[signum] = _replaced[signum][0], action
    if ours is _on_group_signal:
        system.restart_calls(signum, True)  # Native code in a sample must not see EINTR.
        record_sender(signum)
        _status.follows |= 1 << signum
        _status.dies_of = _status.dies_of & ~(1 << signum) | _is_fatal(signum) << signum


def _is_fatal(signum: int) -> bool:
    """Whether this signal would end a stock worker. There, SIGTERM has torch's handler, which
    does."""
    return signum == signal.SIGTERM or _replaced[signum][0] is None


def _is_plain(signum: int) -> bool:
    """Whether we may replace its handler. Subprocesses inherit an ignored signal, and a native
    handler may be faulthandler's."""
    return callable(_signal.getsignal(signum)) or system.has_default_action(signum)


@wraps(_set_handler)
def _note_handler(signum: int, handler: object) -> object:
    """The main process kills a worker that sits on a fatal signal in native code. It must not, once
    the dataset has had a handler of its own for that signal, if only for one sample."""
    previous = _set_handler(signum, handler)
    if os.getpid() == _pid:
        _status.follows &= ~(1 << signum)
    return previous


def _on_group_signal(signum: int, frame: Optional[FrameType]) -> None:
    handler = _replaced[signum][0]
    if os.getpid() != _pid:  # Native code has forked this child, so no fork hook has run.
        _restore()
        os.kill(os.getpid(), signum)
    elif _status.order:
        _on_wake(signum, frame)
    elif _is_jobs(signum):
        if handler is not None and _is_datasets(handler, signum):
            handler(signum, frame)
    elif _is_fatal(signum):
        _restore_one(signum)
        os.kill(_pid, signum)
    elif handler is not None:
        handler(signum, frame)


def _is_jobs(signum: int) -> bool:
    """Ask the main process whether it has got this signal too, and wait for its answer."""
    code, link, status = _sent_by_self(signum), _link, _status
    if link is None:  # This is a fork server.
        return code is None
    ticket = status.asked = status.asked + 1
    with suppress(OSError):
        link.control.send(bytes([signum | ASKING]))
    if code == BY_RAISE:  # That goes to one thread, so it is never the job's.
        return False
    while status.answered < ticket:
        if system.readable([link.lifeline], 0.002):  # The main process has died.
            return False
    verdict = status.verdict(signum)
    return verdict == Whose.JOB or (verdict == Whose.UNKNOWN and code is None)


def _is_datasets(handler: Handler, signum: int) -> bool:
    with suppress(Exception):  # A proxy or an empty closure can make the search fail.
        return _dataset is not None and _belongs_to(handler, signum, _dataset)
    return False


def _on_wake(signum: int, frame: Optional[FrameType]) -> None:
    """The main process has sent the wake signal, for this worker to carry out its order."""
    order = _status.order if os.getpid() == _pid else 0
    if not order:
        stock_handler = _replaced[signum][0]
        if stock_handler is not None:
            stock_handler(signum, frame)
    elif order == Order.TERMINATE:
        os._exit(0)  # torch's handler does this when the worker's parent sends it a SIGTERM.
    elif order != Order.UNWIND:
        _set_handler(order, _signal.SIG_DFL)
        os.kill(_pid, order)
    # At a bad moment we do nothing, because the main process repeats its wake signal.
    elif _may_unwind and _status.state in (State.INITIALIZING, State.IDLE, State.LOADING):
        if not frames.in_finalizer(frame):
            _status.state = State.LEAVING
            raise WorkerExit


def _on_unraisable(
    hook: Callable[["sys.UnraisableHookArgs"], object], lost: "sys.UnraisableHookArgs"
) -> None:
    if lost.exc_type is WorkerExit:  # It has landed in a callback that `in_finalizer` misses.
        _status.state = State.LOADING  # This makes the main process wake us again.
    else:
        hook(lost)


def _before_fork() -> None:
    # Python would drop a signal that reaches the new child before `_restore` has run, and would
    # report it as the worker's.
    _forking.blocked = signals.unblocked(system.GROUP)
    system.sigmask(_forking.blocked, block=True)


def _after_fork() -> None:
    system.sigmask(vars(_forking).pop("blocked", ()), block=False)


def _restore() -> None:
    """Give stock's handlers to a process that the dataset has forked."""
    if _link is not None and _link.control.fileno() >= 0:
        previous = signal.set_wakeup_fd(-1)
        if previous != _link.control.fileno():
            signal.set_wakeup_fd(previous)
        _link.control.close()
    for signum in _replaced:
        if _signal.getsignal(signum) in (_on_group_signal, _on_wake):
            _restore_one(signum)
    _after_fork()


def _restore_one(signum: int) -> None:
    handler, action = _replaced[signum]
    # Going by way of SIG_IGN would discard a SIGTERM that is already pending.
    _set_handler(signum, _signal.SIG_DFL if handler is None else handler)
    signals.set_action(signum, action)


def _before_finalization() -> None:
    """A spawned worker's interpreter puts back the default action of each handler as it exits."""
    if os.getpid() != _pid:
        return
    # From Python 3.13 the exit hooks would come after this, and their subprocesses would inherit
    # the ignored signals.
    stdlib.run_exit_hooks()
    for signum in system.GROUP:
        if _signal.getsignal(signum) is _on_group_signal:
            _set_handler(signum, _signal.SIG_IGN)
    signal.set_wakeup_fd(-1)


# Whether this process has sent a signal to itself. Only Linux tells.
#
# A program that ignores SIGTERM keeps no record of it, so the main process cannot say whether a
# worker's SIGTERM is the job's or numba's `raise(SIGTERM)`. The sender settles that.
#
# Python does not tell a handler the sender. But the kernel leaves a `siginfo_t` on the stack on
# which the C handler has run. So we have that handler run on a stack of ours, and look there
# afterwards. The next signal overwrites it, and other threads have no such stack, so finding
# nothing proves nothing.


BY_KILL, BY_RAISE = 0, -6  # SI_USER, which may have gone to the whole group too, and SI_TKILL
# These machines share the layouts of `struct sigaction`, `stack_t` and `siginfo_t` that we use.
_KNOWS_SIGINFO = sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64", "ppc64le")
_ACTION_FLAGS = 0x08000004  # SA_ONSTACK and SA_SIGINFO
# Each of five signals that come together takes up to 12 KB, for its registers. This is twice that.
_STACK_BYTES = 1 << 17
if _KNOWS_SIGINFO:  # The main process does this once, for all the workers that it forks.
    _allocate, _use_stack = system.libc["calloc"], system.libc["sigaltstack"]
    _allocate.restype = ctypes.c_size_t
    # It is never freed, as a signal can come while Python exits.
    _STACK = _allocate(1, _STACK_BYTES)
    _DESCRIPTION = struct.pack("PiN", _STACK, 0, _STACK_BYTES)


def record_sender(signum: int) -> None:
    """Call this on the main thread, after each `signal.signal` and `faulthandler.enable`."""
    if _KNOWS_SIGINFO and not _use_stack(_DESCRIPTION, None):
        action = signals.get_action(signum)
        action[signals.FLAGS] |= _ACTION_FLAGS
        signals.set_action(signum, action)


def _sent_by_self(signum: int) -> Optional[int]:
    """`BY_KILL` or `BY_RAISE`, if the latest signal was this one and came from this process."""
    if not _KNOWS_SIGINFO:
        return None
    stack = ctypes.string_at(_STACK, _STACK_BYTES)
    for code in (BY_KILL, BY_RAISE):
        # A `siginfo_t` begins with the signal, an errno, the code, padding, and the sender's pid.
        at = stack.find(struct.pack("5i", signum, 0, code, 0, os.getpid()))
        if at >= 0:
            ctypes.memset(_STACK + at, 0, 4)
            return code
    # `_thread.interrupt_main` runs the Python handler with no real signal.
    return BY_KILL if signum == signal.SIGINT and stack == bytes(_STACK_BYTES) else None


# Whether a handler of the program's is also the dataset's, and so has to run in a worker too.
#
# A stream may end when a handler has set a flag. A forked worker has its own copy of that flag, so
# if only the main process ran the handler, the stream would never end.


# A flag is near the dataset. Walking all of its samples would take long, and copy their pages.
_MOST_OBJECTS, _MOST_ITEMS = 20000, 1000


def _belongs_to(handler: object, signum: int, dataset: object) -> bool:
    held, owners = _held_by(dataset), _owners(handler)
    if signum == signal.SIGTERM:
        # Stock's workers never run this handler. If a trainer that the dataset points back to saved
        # its model here, each worker's stale copy would overwrite the checkpoint.
        owners = [each for each in owners if each is dataset or not _holds_model(each)]
    return not {*map(id, owners)}.isdisjoint(map(id, held)) or _sets_global(handler, held)


def _owners(handler: object) -> List[object]:
    """The objects on which the handler may set a flag."""
    if isinstance(handler, partial):
        return [*_owners(handler.func), *handler.args[:1]]
    if isinstance(handler, FunctionType):  # as in `lambda *_: event.set()`
        named = inspect.getclosurevars(handler)
        things = (*named.nonlocals.values(), *named.globals.values())
        return [each for each in things if type(each) is threading.Event]
    return [getattr(handler, "__self__", handler)]


def _sets_global(handler: object, held: List[object]) -> bool:
    """Whether it assigns to a global variable that a method of one of these objects names."""
    if not isinstance(handler, FunctionType):
        return False
    flags = {each.argval for each in dis.get_instructions(handler) if each.opname == "STORE_GLOBAL"}
    kinds = {kind for each in held for kind in type(each).__mro__}
    methods = (
        each for k in kinds if k.__module__ == handler.__module__ for each in vars(k).values()
    )
    return any(flags.intersection(names_in(code_of(each))) for each in methods)


def _holds_model(thing: object) -> bool:
    return any(hasattr(type(each), "named_parameters") for each in _held_by(thing))


def _held_by(root: object) -> List[object]:
    """It and what it refers to, nearest first. Classes and modules would lead to everything."""
    found, seen = [root], {id(root)}
    for thing in found:
        kind = type(thing)
        if len(found) > _MOST_OBJECTS or issubclass(kind, (type, ModuleType, FrameType)):
            continue
        if kind in (list, tuple, dict, set) and len(thing) > _MOST_ITEMS:  # type: ignore[arg-type]
            continue
        parts = thing.__closure__ or () if type(thing) is FunctionType else gc.get_referents(thing)
        found += [each for each in parts[:_MOST_ITEMS] if id(each) not in seen]
        seen.update(map(id, parts[:_MOST_ITEMS]))
    return found
