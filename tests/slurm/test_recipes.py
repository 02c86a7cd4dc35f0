"""The recipes, as the manual has them, under a real Slurm. `./dev slurm` runs this file."""

import os
import re
from contextlib import suppress
from pathlib import Path

import cluster
import pytest
from cluster import call, until
from support import events

from torchfix._base import processes

pytestmark = pytest.mark.slurm
DOCS = Path(__file__).resolve().parents[2] / "docs"


def recipe(name):
    text = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    (block,) = re.findall(rf"(?s)<!-- run as {name} -->\n```\w+\n(.*?)```", text)
    return block


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    reason = cluster.obstacle()
    if reason:
        pytest.exit(f"The Slurm recipes cannot run on this machine: {reason}.", 1)
    with cluster.running(tmp_path_factory.mktemp("slurm")):
        yield


class Job:
    def __init__(self, folder, script, program):
        self.folder, model = folder, Path(__file__).with_name("model.py").read_text()
        (folder / "train.py").write_text(f"{model}\n{recipe(program)}")
        (folder / "job.sh").write_text(recipe(script))
        # The node's name does not resolve in a network that has only loopback.
        env = {**os.environ, "PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        self.id = call("sbatch", "--parsable", "job.sh", cwd=folder, env=env)

    @property
    def output(self):
        return processes.read(str(self.folder / f"slurm-{self.id}.out"))

    @property
    def state(self):
        return call("squeue", "-h", "--states=all", "-j", self.id, "-o", "%T")

    def said(self, word, rank=0):
        return [int(number) for number in re.findall(rf"rank {rank} {word} (\d+)", self.output)]

    def set_minutes(self, minutes):
        call("scontrol", "update", f"JobId={self.id}", f"TimeLimit={minutes}")

    def processes(self):
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                found += [pid] if os.readlink(f"/proc/{pid}/cwd") == str(self.folder) else []
        return found

    def finish(self, state):
        until(lambda: self.state == state, state)
        until(lambda: not self.processes(), "end of the job's processes", 5)


@pytest.fixture
def submit(slurm, tmp_path):
    jobs = []

    def submit(script="job.sh", program="train.py"):
        jobs.append(Job(tmp_path, script, program))
        until(lambda: jobs[-1].said("step"), "first step")
        assert len(jobs[-1].processes()) >= 3
        return jobs[-1]

    yield submit
    for job in jobs:
        print(job.output[-6000:])
        call("scancel", "--quiet", job.id)


def test_a_warning_saves_and_requeues_and_the_job_resumes(submit):
    job = submit()
    job.set_minutes(2)  # The warning is then due.
    until(lambda: job.state == "PENDING", "requeue")
    assert not job.processes()
    job.set_minutes(60)
    (saved,) = job.said("saved")
    until(lambda: job.said("step")[-1] > saved, "further step")
    assert job.said("resumed") == [saved]
    call("scancel", job.id)
    job.finish("CANCELLED")
    assert "Traceback" not in job.output


def test_scancel_saves(submit):
    job = submit()
    call("scancel", job.id)
    job.finish("CANCELLED")
    assert job.said("saved")[0] >= 8 and "Traceback" not in job.output


def test_a_stuck_worker_is_shown_by_inspect_and_reported_at_the_time_limit(submit, tmp_path):
    (tmp_path / "hang").touch()
    job = submit()
    answer = call("sh", "-c", recipe("inspect.sh"), env={**os.environ, "JOB": job.id})
    assert "is loading sample 8 of batch 8" in answer and "in read_from_the_network" in answer
    job.set_minutes(1)
    job.finish("TIMEOUT")
    assert "in read_from_the_network" in job.output.partition("at SIGTERM.")[2]
    assert job.said("saved") == [8]
    lines = events(tmp_path, f"torchfix-{job.id}.jsonl")
    assert [line["event"] for line in lines] == ["sigterm", "timeout", "cut_short"]
    assert {line["rank"] for line in lines} == {0}


def test_two_ranks_under_torchrun_save_the_same_step(submit):
    job = submit("torchrun.sh", "ranks.py")
    answer = call("sh", "-c", recipe("inspect.sh"), env={**os.environ, "JOB": job.id})
    assert ", rank 1: " in answer and answer.count("The loader of Samples") == 2
    call("scancel", job.id)
    job.finish("CANCELLED")
    assert job.said("saved", 0) == job.said("saved", 1) != [] and "DataLoader" not in job.output
