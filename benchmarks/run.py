"""Compare torchfix with stock torch, in alternating processes. Run it on an idle machine."""

import argparse
import json
import os
import platform
from contextlib import closing
from importlib.util import find_spec
from typing import Any, Dict, List

import batches
import measures
import report
import torch

from torchfix._doctor.harness import Launcher, launcher

STOCK = {"TORCHFIX_DISABLE": "1"}
SIDES = {"stock": STOCK, "patched": {}, "control": STOCK, "spdl": {**STOCK, batches.PEER: "1"}}


def run(measure: measures.Measure, launch: Launcher, rounds: int) -> Dict[str, Any]:
    has_peer = measure.has_peer and find_spec("spdl") is not None
    names = [side for side in SIDES if side != "spdl" or has_peer]
    values: Dict[str, List[float]] = {side: [] for side in SIDES}
    for _ in range(rounds):
        names = [*names[1:], names[0]]  # No side always goes first.
        for side in names:
            if side == "patched" or measures.ENDLESS not in values["stock"]:
                values[side].append(measure.take(launch, SIDES[side]))
    facts = {name: value for name, value in measure._asdict().items() if name != "take"}
    return {**facts, **values, "endless": measures.LIMIT}


def main() -> None:
    known = measures.all_measures()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of: {' '.join(m.name for m in known)}")
    parser.add_argument("--rounds", type=int, default=0, help="instead of each measure's own")
    parser.add_argument(
        "--write", action="store_true", help="put these rows into this torch's table in the docs"
    )
    args = parser.parse_args()
    unknown = set(args.names) - {measure.name for measure in known}
    if unknown:
        parser.error(f"no measure is named {unknown.pop()}")

    version = torch.__version__.partition("+")[0]
    if args.write and args.names and not (report.RUNS / f"{version}.json").exists():
        parser.error("--write with names needs an earlier run of all measures, for the other rows")
    title = f"torch {version}, Python {platform.python_version()}, {os.cpu_count()} cores"
    print(f"{title}\n\n{report.HEADER}", flush=True)
    results = []
    with closing(launcher(["jobs"])) as launch:
        for measure in known:
            if measure.name in args.names or not args.names:
                results.append(run(measure, launch, args.rounds or measure.rounds))
                print(report.row(results[-1]), flush=True)
    if args.write:
        report.RUNS.mkdir(parents=True, exist_ok=True)
        file = report.RUNS / f"{version}.json"
        earlier = json.loads(file.read_text())["results"] if args.names else []
        rows = {result["name"]: result for result in [*earlier, *results]}
        results = [rows[measure.name] for measure in known if measure.name in rows]
        file.write_text(json.dumps({"title": title, "results": results}))
        report.write_docs()


if __name__ == "__main__":
    main()
