#!/usr/bin/env python3
"""Times `parorch merge` on 10,000 records, beside Python reading and writing the same JSON.

The records are copies of a real one of 25 steps. They are merged from one file, from a file each,
and from a results folder, which holds every record twice. Exits with 1 if one takes over 3 s.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

RECORDS = 10_000
GOAL_S = 3.0
PARORCH = sys.argv[1] if len(sys.argv) > 1 else "build/bin/parorch"


def parorch(*arguments: str) -> bytes:
    return subprocess.run([PARORCH, *arguments, "--json"], capture_output=True, check=True).stdout


def python_merge(folder: Path) -> str:
    return json.dumps([json.loads(file.read_bytes()) for file in folder.rglob("*.json")])


def best_of_three_s(action: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def write(path: Path, value: object, indent: int | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=indent))


def main() -> int:
    met = True
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        real = json.loads(parorch("run", "--model", "tiny", "--out", str(root / "real")))
        records = [{**real, "id": f"{number:016x}"} for number in range(RECORDS)]
        write(root / "one-file/all.json", records)
        write(root / "results-folder/results.json", records)
        for record in records:
            write(root / f"many-files/{record['id']}.json", record)
            write(root / f"results-folder/runs/{record['id']}/1/record.json", record, indent=1)
        for case in ("one-file", "many-files", "results-folder"):
            merge = partial(parorch, "merge", str(root / case))
            assert len(json.loads(merge())) == RECORDS
            ours = best_of_three_s(merge)
            peer = best_of_three_s(partial(python_merge, root / case))
            print(f"{case:15} {ours:.2f} s, {ours / peer:.2f} of Python's {peer:.2f} s")
            met = met and ours < GOAL_S
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
