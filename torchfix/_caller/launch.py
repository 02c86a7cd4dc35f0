"""Start one worker, so that no signal reaches it before its handlers are in place."""

import multiprocessing
import pickle
import time
from multiprocessing.process import BaseProcess
from typing import List, Optional

from .._base import clock, signals, stdlib, system
from .._base.deferral import PATIENCE
from .._base.transfer import Reducers
from .._channel import pickling
from .._channel.link import Link
from .._group.group import WorkerGroup
from .._group.handle import WorkerHandle
from .._reports import events, log
from .._supervisor.supervisor import Supervisor
from .._worker import garbage
from . import registry, waiting
from .fork_alarm import Alarm
from .spawning import Launch

METHODS = ("fork", "spawn", "forkserver")


def start(
    supervisor: Supervisor,
    worker: WorkerHandle,
    unsent: List[Link],
    process: BaseProcess,
    alarm: Optional[Alarm],
    ours: Reducers,
) -> None:
    """Takes the place of `Process.start`. There is an alarm if that forks."""
    group, config = supervisor.group, supervisor.group.config
    del vars(process)["start"]
    waiting.safe_point(group)  # A Ctrl-C need not wait for the remaining workers.
    is_default_unset = multiprocessing.get_start_method(allow_none=True) is None
    call = group.call
    with Launch(worker, unsent, config.fixes.worker) as launch:
        try:
            if call is not None:
                call.starting = worker.number
            if alarm is not None:
                _fork(supervisor, worker, process, alarm)
            else:
                group.supervisor_wakeup.wake()  # It has to listen to this worker from now on.
                pickling.call(ours, None, process.start)
        except (ConnectionError, EOFError):
            if not launch.has_begun:
                raise
            group.request_stop(events.on_death(group, worker, *launch.await_death()))
            raise waiting.Ended from None
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            if config.is_method_by_setting and config.method != "fork":
                _blame_setting(error, config.method)
            raise
        finally:
            if call is not None:
                call.starting = None
            if stdlib.has_started(process):
                _adopt(group, worker, process)
            else:
                launch.abort()
            if config.is_method_by_setting and is_default_unset:
                multiprocessing.set_start_method(None, force=True)  # Spawning has set the default.


def _fork(supervisor: Supervisor, worker: WorkerHandle, process: BaseProcess, alarm: Alarm) -> None:
    group = supervisor.group
    supervisor.pause()
    log.flush()  # The child would inherit the locks that a handler holds.
    for other in registry.groups():
        # A starting pin thread holds locks that the child would inherit (pytorch #130610).
        if other is not group and other.pin.thread is not None:
            while not other.pin.is_set_up.wait(0.025):
                waiting.safe_point(group)
    # A signal with its default action stays unblocked, so that `kill` still ends a hang in fork.
    handled = [signum for signum in system.GROUP if not system.has_default_action(signum)]
    fixes = group.config.fixes
    with signals.blocked(handled if fixes.worker else ()), garbage.forking(fixes.inherited_garbage):
        alarm.call(worker.number, process.start)


def _adopt(group: WorkerGroup, worker: WorkerHandle, process: BaseProcess) -> None:
    if group.config.fixes.worker and group.config.method == "forkserver":
        # The worker arms its lifeline itself, but only after imports that may take seconds.
        system.kill_with_parent(process.pid or 0, worker.far_lifeline)
    worker.adopt(process)
    if group.config.method != "fork":  # Otherwise the supervisor is paused.
        group.supervisor_wakeup.wake()


def wait_until_guarded(group: WorkerGroup) -> None:
    """The program may set a handler next, and a worker that has not run yet would miss that."""
    deadline = clock.now() + PATIENCE / 2
    while group.config.method == "fork" and clock.now() < deadline:
        if group.lifecycle.is_stop_requested or all(each.status.state for each in group.workers):
            return
        time.sleep(0.0001)


def _blame_setting(error: BaseException, method: str) -> None:
    note = (
        f"TORCHFIX_START_METHOD={method} is why this had to be pickled. Make the dataset, "
        "collate_fn and worker_init_fn picklable (no lambdas, local classes, locks or open "
        "files), or unset TORCHFIX_START_METHOD."
    )
    error.args = (f"{error}\n{note}",)
