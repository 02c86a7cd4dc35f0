"""A Slurm of one node, for the recipes. As a script, this says what the machine lacks for it."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "scancel", "ip")
CLONE_NEWNET = 0x40000000


def obstacle():
    missing = [name for name in PROGRAMS if not shutil.which(name)]
    if missing:
        return f"it lacks {', '.join(missing)}. On Debian: apt-get install slurm-wlm munge iproute2"
    if os.geteuid():
        return "it needs root, to start Slurm's daemons"
    # srun listens on every address, so this process and its children get a network of their own.
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        return f"it may not make a network namespace: {os.strerror(ctypes.get_errno())}"
    return None


def call(*command, **options):
    return subprocess.check_output(command, universal_newlines=True, **options).strip()


def until(condition, what, limit=180):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, f"no {what} within {limit} s"
        time.sleep(0.2)


def configuration(folder):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "recipes",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmUser": "root",
        # A requeued job waits until its credential has expired, by default for two minutes.
        "AuthInfo": f"socket={folder}/munge,cred_expire=15",
        "ProctrackType": "proctrack/linuxproc",  # A container may not have cgroups to give.
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=2",
        "MailProg": shutil.which("true"),
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder,
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=16",
        "PartitionName": f"all Nodes={host} Default=YES",
    }
    return "".join(f"{name}={value}\n" for name, value in settings.items())


@contextmanager
def daemon(folder, *command):
    def reset_signals():  # Jobs inherit them, and a shell's background job ignores these.
        for signum in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(signum, signal.SIG_DFL)

    with open(folder / f"{command[0]}.log", "w") as log:
        options = {"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL, "cwd": folder}
        process = subprocess.Popen(
            command, start_new_session=True, preexec_fn=reset_signals, **options
        )
    try:
        yield
    finally:
        process.terminate()
        process.wait()


@contextmanager
def running(folder):
    """Call `obstacle` first. All files, the daemons' logs too, are in that folder."""
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "SRUN"))]:
        del os.environ[name]
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    (folder / "slurm.conf").write_text(configuration(folder))
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(128))
    call("ip", "link", "set", "lo", "up")
    # Slurm asks for addresses with AI_ADDRCONFIG, which finds none if 127.0.0.1 is the only one.
    call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    files = {"socket": "munge", "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
    with ExitStack() as stack:
        options = (f"--{option}={folder / name}" for option, name in files.items())
        stack.enter_context(daemon(folder, "munged", "--foreground", "--force", *options))
        until((folder / "munge").exists, f"munged; see {folder}", 30)
        stack.enter_context(daemon(folder, "slurmctld", "-D", "-c"))
        stack.enter_context(daemon(folder, "slurmd", "-D"))
        until(lambda: call("sinfo", "-h", "-o", "%T") == "idle", f"idle node; see {folder}", 60)
        try:
            yield
        finally:
            call("scancel", "--partition=all")
            until(lambda: not call("squeue", "-h"), "end of the jobs")


if __name__ == "__main__":
    reason = obstacle()
    sys.exit(reason and f"The Slurm recipes cannot run on this machine: {reason}.")
