"""Stop train.py in three ways, without and with torchfix, and show how each run ends."""

import signal
import sys
import textwrap
import time
from pathlib import Path
from typing import Sequence

from torchfix._doctor.harness import Failed, Job

TRAIN = Path(__file__).resolve().with_name("train.py")
PATIENCE = 15.0
STOPS = (
    ("Ctrl-C", signal.SIGINT, ()),
    ("Ctrl-C, which the script catches to go on", signal.SIGINT, ("--resume", "--epochs=1")),
    ("SIGTERM to the whole job, as Slurm or torchrun sends it", signal.SIGTERM, ()),
)


def show(signum: int, args: Sequence[str], patched: bool) -> None:
    print("  with torchfix:" if patched else "  stock torch:", flush=True)
    env = {"TORCHFIX_DISABLE": "0" if patched else "1"}
    with Job().execute([sys.executable, str(TRAIN), *args], env) as job:
        job.wait_for("epoch", 2, limit=120)
        before = len(job.stdout.splitlines())
        job.signal_group(signum)
        start = time.monotonic()
        try:
            job.until(lambda: job.status is not None and not job.processes(), "end", PATIENCE)
            end = f"exit status {job.status} after {time.monotonic() - start:.1f} s"
        except Failed:
            end = f"still running after {PATIENCE:g} s"
        saved = "saved" if (job.folder / "checkpoint.pt").exists() else "no"
        lines = [*job.stdout.splitlines()[before - 1 :], *job.stderr.splitlines()]
        if len(lines) > 10:
            lines[3:-3] = [f"... {len(lines) - 6} more lines ..."]
        print(textwrap.indent("\n".join(lines), "    | "))
        print(f"    {end}, {saved} checkpoint\n", flush=True)


if __name__ == "__main__":
    for title, signum, args in STOPS:
        print(title)
        for patched in (False, True):
            show(signum, args, patched)
