#!/usr/bin/env python3
"""Times `parorch report` and `merge --out` on 10,000 and 100,000 records in one table.

The records are copies of a real one, each with its own seed. Exits with 1 unless 10,000 are
reported in under 5 s, and ten times as many take each command under 15 times as long.
It needs 6 GB.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

COUNTS = (10_000, 100_000)
GOAL_S = 5.0
MOST_GROWTH = 15
PARORCH = sys.argv[1] if len(sys.argv) > 1 else "build/bin/parorch"


def cpu_s(*arguments: str | Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([PARORCH, *arguments], stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    times: dict[str, list[float]] = {"report": [], "merge": []}
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        run = [PARORCH, "run", "--model=tiny", "--steps=3", "--warmup=0", "--json", "--out", name]
        real = json.loads(subprocess.run(run, capture_output=True, check=True).stdout)
        for count in COUNTS:
            file = root / "many.json"
            records = [
                real | {"id": f"{seed:016x}", "config": real["config"] | {"seed": seed}}
                for seed in range(count)
            ]
            file.write_text(json.dumps(records))
            times["report"].append(cpu_s("report", file))
            times["merge"].append(cpu_s("merge", file, "--out", root / str(count)))
    for command, (few, many) in times.items():
        print(f"{command:7} {few:.1f} s and {many:.1f} s of CPU time: {many / few:.1f} times")
    linear = all(many < MOST_GROWTH * few for few, many in times.values())
    return 0 if linear and times["report"][0] < GOAL_S else 1


if __name__ == "__main__":
    sys.exit(main())
