#!/usr/bin/env python3
"""A sweep of real faults, during which parorch is killed again and again.

It passes if every config ends with exactly one record, that record is right, and no process is
left. The defaults are the full soak; CTest runs a short one.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Config = dict[str, Any]

STATUS_OF_FAULT = {
    "oom": "OOM",
    "segv": "crash",
    "kill": "crash",
    "hang": "timeout",
    "comm": "NCCL-crash",
    "nan": "diverged",
}
LAYOUTS: list[Config] = [
    {"ranks": 2, "strategy": "zero0"},
    {"ranks": 3, "strategy": "zero3"},
    {"ranks": 2, "tp": 2},
    {"ranks": 4, "tp": 2, "pp": 2},
]
STEPS = 3


def random_config(rng: random.Random, number: int) -> Config:
    config = {**rng.choice(LAYOUTS), "seed": number}
    kind = rng.choice([*STATUS_OF_FAULT, None, None, None])
    if kind:
        config["fault"] = f"{kind}@{rng.randrange(config['ranks'])}:{rng.randrange(STEPS)}"
    if kind == "hang":
        config["stall_timeout"] = 3
    return config


def mistakes(config: Config, records: list[Config]) -> list[str]:
    if len(records) != 1:
        return [f"{len(records)} records"]
    record = records[0]
    kind, _, place = config.get("fault", "").partition("@")
    found = []
    if record["status"] != STATUS_OF_FAULT.get(kind, "ok"):
        found.append(f"status {record['status']}: {record['error']}")
    elif not kind and len(record["loss"]) != STEPS:
        found.append(f"{len(record['loss'])} losses")
    # Every rank sees the same loss, so divergence has no culprit.
    elif kind not in ("", "nan") and record["failure"]["rank"] != int(place.split(":")[0]):
        found.append(f"the wrong rank: {record['error']}")
    if record["attempts"]:
        found.append("a finished config was run again")
    return found


def marked_processes(mark: str) -> list[str]:
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            if mark.encode() in path.read_bytes():
                found.append(path.parent.name)
        except OSError:
            continue
    return found


def wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def soak(parorch: str, count: int, kills: int, rng: random.Random, folder: Path) -> list[str]:
    configs = [random_config(rng, number) for number in range(count)]
    defaults = {"model": "tiny", "backend": "cpu", "batch": 1, "warmup": 0, "steps": STEPS}
    (folder / "soak.json").write_text(json.dumps({"defaults": defaults, "include": configs}))
    command = [parorch, "sweep", str(folder / "soak.json"), "--out", str(folder / "out")]
    env = {**os.environ, "PARORCH_SOAK": str(folder)}
    mark = f"PARORCH_SOAK={folder}"
    problems = []

    def kill_at(record_count: int) -> bool:
        """Kills parorch a random moment after it has this many records, unless it has ended."""
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet) as sweep:

            def is_due() -> bool:
                records = len(list(folder.glob("out/runs/*/*/record.json")))
                return records >= record_count or sweep.poll() is not None

            wait_for(is_due, 600)
            time.sleep(rng.uniform(0, 0.4))
            sweep.kill()
        if not wait_for(lambda: not marked_processes(mark), 20):
            problems.append(f"processes {marked_processes(mark)} outlived parorch")
        return sweep.returncode < 0

    killed = sum(kill_at(due) for due in sorted(rng.choices(range(count * 2 // 3), k=kills)))
    last = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    if last.returncode != 0 or killed != kills:
        problems.append(f"{killed} kills, and then exit code {last.returncode}: {last.stderr}")
    if left := marked_processes(mark):
        problems.append(f"processes {left} are left")
    records = json.loads((folder / "out/results.json").read_text())
    for config in configs:
        own = [record for record in records if record["config"]["seed"] == config["seed"]]
        problems += [f"{config}: {mistake}" for mistake in mistakes(config, own)]
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parorch", default="build/bin/parorch")
    parser.add_argument("--configs", type=int, default=200)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory(prefix="parorch-soak-") as folder:
        problems = soak(options.parorch, options.configs, options.kills, rng, Path(folder))
    print(*problems, sep="\n", end="\n" if problems else "")
    print(f"{options.configs} configs, {options.kills} kills: {len(problems)} problems")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
