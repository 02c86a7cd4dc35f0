"""The doctor's experiments. Each is a script as its author would write it, and a check of it."""

import multiprocessing
import os
import signal
import time
from contextlib import closing
from typing import Callable, Iterator

import torch

from .._base import system
from .._base.protocols import TypedDict
from . import parts
from .harness import KILL, Failed, Job, launcher, require
from .parts import Samples, index_of, loader, say

# This many seconds tell a stall from none, with room for a busy machine: 3 on Linux. Elsewhere
# workers are spawned, and each takes seconds to start and to exit, so it is 12.
PROMPT = Job.patience / 10


def load_ordinary_batches() -> None:
    pairs = zip(*(loader(parts.Records(256), batch_size=32, num_workers=n) for n in (2, 0)))
    say("same", sum(parts.are_equal(*pair) for pair in pairs))


def ordinary(job: Job) -> None:
    require(job.wait_for("same") == "8", "batches differ from those without workers")
    job.finish()


def wait_on_native_code() -> None:
    list(loader(Samples(work=parts.blocked_in_native_code)))


def ctrl_c(job: Job) -> None:
    job.wait_for("busy", 2)
    job.signal_group(signal.SIGINT)
    job.workers_gone(PROMPT)
    job.finish_interrupted()


def catch_and_go_on() -> None:
    batches = iter(loader(Samples(20)))
    seen = [index_of(next(batches)) for _ in range(4)]
    try:
        say("ready")
        parts.wait_for_signal()
    except KeyboardInterrupt:
        time.sleep(0.3)  # A worker that cannot bear the signal has died of it by then.
    say("complete", seen + [index_of(batch) for batch in batches] == list(range(20)))


def resume(job: Job) -> None:
    job.wait_for("ready")
    job.signal_group(signal.SIGINT)
    require(job.wait_for("complete", limit=PROMPT) == "True", "batches were lost or repeated")
    job.finish()


def checkpoint_on_sigterm() -> None:
    signal.signal(system.TERM, lambda signum, frame: say("handler", os.getpid()))
    for step, _ in enumerate(loader(Samples(20))):
        if step == 4:
            say("ready")
            parts.wait_for()
            time.sleep(0.3)
    say("saved")


def sigterm(job: Job) -> None:
    job.wait_for("ready")
    job.signal_group(system.TERM)
    job.allow()
    job.wait_for("saved", limit=PROMPT)
    require(job.said("handler") == [str(job.pid)], "the handler did not run once, in main")
    job.finish()


def writes_cache(index: int) -> None:
    say("busy")
    parts.wait_for("finish")
    say("written")


def leave_early() -> None:
    batches = iter(loader(Samples(work=writes_cache), batch_size=4))
    parts.wait_for()
    say("leaving")
    del batches
    say("left")


def leave(job: Job) -> None:
    job.wait_for("busy", 2)
    job.allow()
    job.wait_for("leaving")
    time.sleep(0.5)  # A `break` that does not wait has returned by then.
    require(not job.said("left"), "the loop was left before its workers had gone")
    job.allow("finish")
    job.wait_for("left", limit=PROMPT)
    require(len(job.said("written")) >= 2, "the samples in hand were cut short")
    require(len(job.said("written")) == 2, "it waited for the rest of each batch")
    job.finish()


def orphans(job: Job) -> None:
    job.wait_for("busy", 2)
    os.kill(job.pid, KILL)
    job.workers_gone(PROMPT / 2)


def lose_a_worker() -> None:
    batches = iter(loader(Samples()))
    for _ in range(4):
        next(batches)
    try:
        say("ready")
        parts.wait_for()
        time.sleep(0.3)
    except RuntimeError:
        return say("error", "stray")
    try:
        list(batches)
    except RuntimeError as error:
        say("error", str(error).replace("\n", " "))


def dead_worker(job: Job) -> None:
    job.wait_for("ready")
    victim = job.workers[0]
    os.kill(victim, KILL)
    job.allow()
    message = job.wait_for("error", limit=PROMPT)
    require(message != "stray", "the error was thrown into the training step")
    cause = "is killed by signal" if os.name == "posix" else "exited unexpectedly with exit code"
    require(f"(pid {victim}) {cause}" in message, "the error names no cause")
    job.finish()


def keep_every_batch() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    # Stock torch may hang. The time-out also counts the imports of a worker that is not forked.
    is_forked = multiprocessing.get_start_method() == "fork"
    kept = list(loader(Samples(400), timeout=PROMPT if is_forked else 0.8 * Job.patience))
    files = [os.open(os.devnull, os.O_RDONLY) for _ in range(25)]
    say("kept", list(map(index_of, kept)) == list(range(400)), len(files))


def kept_batches(job: Job) -> None:
    require(job.wait_for("kept") == "True 25", "batches were lost or repeated")
    job.finish()


def pin_batches() -> None:
    batches = iter(loader(parts.Records(512), batch_size=32, pin_memory=True))
    seen = [next(batches) for _ in range(4)]
    try:
        say("ready")
        parts.wait_for_signal()
    except KeyboardInterrupt:
        seen += [next(batches) for _ in range(8)]
    del batches  # as at a `break`, while the pin thread has more to do
    pairs = zip(seen, loader(parts.Records(512), batch_size=32, num_workers=0))
    say("pinned", sum(a["image"].is_pinned() and parts.are_equal(a, b) for a, b in pairs))


def pinning(job: Job) -> None:
    job.wait_for("ready")
    job.signal_group(signal.SIGINT)
    require(job.wait_for("pinned") == "12", "batches are not pinned, or not intact")
    job.finish()


EXPERIMENTS = (
    ("Images, labels and paths arrive intact", load_ordinary_batches, ordinary),
    ("Ctrl-C ends workers stuck in native code", wait_on_native_code, ctrl_c),
    ("A caught Ctrl-C loses no batch", catch_and_go_on, resume),
    (f"{system.TERM.name} leaves time for a checkpoint", checkpoint_on_sigterm, sigterm),
    ("`break` waits for one sample, not the batch", leave_early, leave),
    ("Workers die with a killed parent", wait_on_native_code, orphans),
    ("A dead worker is one clear error", lose_a_worker, dead_worker),
    ("400 batches are kept under `ulimit -n 256`", keep_every_batch, kept_batches),
    ("Pinned batches survive Ctrl-C and `break`", pin_batches, pinning),
)
# Stock torch does these in another way on purpose, and loses no work by that. It finishes the batch
# at a `break`, and raises a worker's death at once, wherever the program is.
_CHOICES = (leave, dead_worker)


class Verdict(TypedDict):
    ok: bool
    detail: str


class Result(TypedDict):
    name: str
    title: str
    is_choice: bool  # whether stock torch's failing it is only a difference, and no fault
    stock: Verdict
    patched: Verdict


def run_all() -> Iterator[Result]:
    with closing(launcher([__name__])) as launch:
        for title, script, check in EXPERIMENTS:
            if check is kept_batches and os.name != "posix":  # Windows has no such limit.
                continue
            if check is pinning and not torch.cuda.is_available():
                continue
            try:
                stock = _judge(launch(script, TORCHFIX_DISABLE="1"), check)
            except NotImplementedError:  # The system cannot send that signal.
                continue
            name, patched = check.__name__.replace("leave", "break"), _judge(launch(script), check)
            yield {
                "name": name,
                "title": title,
                "is_choice": check in _CHOICES,
                "stock": stock,
                "patched": patched,
            }


def _judge(job: Job, check: Callable[[Job], None]) -> Verdict:
    with job:
        try:
            check(job)
        except (Failed, ProcessLookupError) as failure:
            return {"ok": False, "detail": str(failure)}
    return {"ok": True, "detail": ""}
