"""Run one program on stock torch and with torchfix, and compare all that it can observe."""

import re

_BOOKKEEPING = ("main", "worker", "busy")  # lines with a pid, in no fixed order
# What stock's workers leave in TMPDIR when they end abruptly: a folder, or tempfile's trial file.
_LITTER = re.compile(r"pymp-.*|\w{8}")
# What stock torch prints in some runs only. torchfix must never print it.
_NOISE = re.compile(
    # At exit on 1.11, as the order of its modules' clean-up has it.
    r"Exception ignored in: <function StorageWeakRef.*\n(?:.*\n)+?AttributeError.*"
    # If a worker has gone, and its task queue is closed, before that queue's thread has written.
    # Two such threads can print by turns.
    r"|(?:Traceback .*\n)+.*queues\.py.* in _feed\n(?:(?:Traceback| |Broken).*\n)+BrokenPipeError.*"
    # The same, if the program's `os._exit` comes while that thread prints.
    r"|Traceback .*\n(?: .*\n)*\Z"
    # If a worker removes its temporary folder while its feeder thread makes a socket there.
    r"|Traceback .*\n(?: .*\n)+OSError: .* Directory not empty: '.*/pymp-.*"
    # If the exit ends a feeder thread between removing a semaphore and telling the tracker.
    r"|.*resource_tracker: There appear to be 1 leaked semaphore.*\n.*\n.*No such file or directory"
)

# Where stock waits in silence for longer than 5 s, we say why.
SLOW_STOP = re.compile(r"torchfix: DataLoader has waited .* for its workers to stop.*")


def compare(launch, limit=0, status=0, **env):
    stock = observe(launch(**{**env, "TORCHFIX_DISABLE": "1"}), limit, is_stock=True)
    assert stock["status"] == status, "the program does not work on stock torch"
    assert stock["output"], "the program has observed nothing"
    stock["files"] = {n: data for n, data in stock["files"].items() if not _LITTER.fullmatch(n)}
    assert observe(launch(**env), limit) == stock


def observe(job, limit, is_stock=False):
    job.until(lambda: job.status is not None, "exit", limit)
    job.until(lambda: not job.processes(), "end of the job's other processes", limit)
    lines = [line for line in job.stdout.splitlines() if line.strip()]
    files = (path for path in job.folder.iterdir() if path.name not in ("out", "err"))
    stderr = (_NOISE if is_stock else SLOW_STOP).sub("", job.stderr)
    return {
        "status": job.status,
        "output": [line for line in lines if line.split()[0] not in (*_BOOKKEEPING, "status")],
        # A traceback's frames are indented, and do differ. A warning begins with its caller.
        "errors": [
            re.sub(r"^\S+:\d+: |0x[0-9a-f]+", "", line) for line in re.findall(r"(?m)^\S.*", stderr)
        ],
        "files": {path.name: path.is_file() and path.read_bytes() for path in files},
    }
