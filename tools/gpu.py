"""`./dev gpu`: the tests that need a real GPU, and the benchmark's batches to the device.

It runs on the Python that calls it, because the point is that machine's own torch and driver.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# By module, the package to install if it is missing. They go into a folder of their own.
NEEDED = {"pytest": "pytest", "wrapt": "wrapt", "numpy": "numpy", "PIL": "pillow"}
FOLDER = ROOT / ".nox" / "gpu"


def main() -> int:
    if find_spec("torch") is None:
        print(f"Skipped: {sys.executable} has no torch. Set PYTHON to one with a CUDA build.")
        return 0
    import torch

    if not torch.cuda.is_available():
        print(f"Skipped: torch {torch.__version__} sees no GPU. Nothing was run.")
        return 0
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}", flush=True)
    sys.path.append(str(FOLDER))
    missing = [package for module, package in NEEDED.items() if find_spec(module) is None]
    if missing:
        install = [sys.executable, "-m", "pip", "install", "-q", f"--target={FOLDER}"]
        subprocess.run([*install, *missing], check=True)
    path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")]), str(FOLDER)]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    commands = (
        ["-m", "pytest", "-v", "-m", "gpu", "tests/gpu", *sys.argv[1:]],
        ["benchmarks/run.py", "images-device", "--rounds", "3"],
    )
    codes = [subprocess.call([sys.executable, *each], env=env, cwd=ROOT) for each in commands]
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
