"""Run a command under gVisor, the sandbox of several GPU clouds. It needs root and `runsc`.

The command sees this machine's files and its own /proc, /dev and /tmp, and has no network.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Dict, List


def specification(command: List[str]) -> Dict[str, Any]:
    """A container, as the OCI runtime specification describes one."""
    return {
        "ociVersion": "1.0.0",
        "root": {"path": "/"},
        "process": {
            # The shell is PID 1, so it reaps orphans, and the command has default signal actions.
            "args": ["/bin/sh", "-c", '"$@"; exit $?', "sh", *command],
            "cwd": os.getcwd(),
            "env": [f"{name}={value}" for name, value in os.environ.items()],
            "user": {"uid": 0, "gid": 0},
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 20000, "hard": 20000}],
        },
        "mounts": [
            {"destination": path, "type": kind, "source": kind}
            for path, kind in (("/proc", "proc"), ("/dev/shm", "tmpfs"), ("/tmp", "tmpfs"))
        ],
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "mount", "network")]},
    }


def main() -> int:
    if not shutil.which("runsc"):
        sys.exit("This row needs `runsc` on PATH. Debian's package has that name.")
    with tempfile.TemporaryDirectory() as bundle:
        Path(bundle, "config.json").write_text(json.dumps(specification(sys.argv[1:])))
        runsc = ["runsc", f"--root={bundle}/state", "--network=none", "--ignore-cgroups"]
        # gVisor writes to a file from its beginning, over what is there, so it gets only a pipe.
        command = [*runsc, "run", "--bundle", bundle, Path(bundle).name]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as sandbox:
            for line in sandbox.stdout:
                os.write(1, line)
    return sandbox.returncode


if __name__ == "__main__":
    sys.exit(main())
