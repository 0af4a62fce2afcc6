#!/usr/bin/env python3
"""Replays `parorch tune --next` on the published jobs that have many layouts.

A trial looks its layout up among the published runs, and an OOM counts as one. Beside it are going
down the uncorrected plan's order, and random search. Run it from the repository's root.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from published import score

Row = dict[str, Any]
LEAST_LAYOUTS = 24
# After so many trials, within so much of the best.
GOALS = [(5, 0.03), (8, 0.10)]


def jobs_of(paths: list[Path]) -> list[list[Row]]:
    """Of a layout that was run twice, the first run."""
    jobs: dict[str, dict[str, Row]] = defaultdict(dict)
    for path in paths:
        for row in score.load(path):
            jobs[row["group"]].setdefault(json.dumps(row["keys"], sort_keys=True), row)
    return [
        list(rows.values())
        for rows in jobs.values()
        if len(rows) >= LEAST_LAYOUTS and any(row["step_ms"] for row in rows.values())
    ]


def tuned_order(rows: list[Row], parorch: str, hardware: str) -> list[Row]:
    tried: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        sweep, measured = Path(folder, "job.json"), Path(folder, "runs.jsonl")
        defaults = {"model": rows[0]["model_path"], "stack": rows[0]["stack"]}
        sweep.write_text(json.dumps({"defaults": defaults, "include": [r["keys"] for r in rows]}))
        command = [parorch, "tune", str(sweep), "--next", "--json", "--measured", str(measured)]
        while len(tried) < GOALS[-1][0]:
            measured.write_text("".join(json.dumps(row) + "\n" for row in tried))
            done = subprocess.run(
                [*command, "--hardware", hardware], capture_output=True, check=True
            )
            config = json.loads(done.stdout)["next"]
            if config is None:
                break
            matches = [row for row in rows if row["keys"].items() <= config.items()]
            if not matches:
                raise RuntimeError(f"no published run of {config}")
            tried += matches
    return tried


def planned_order(rows: list[Row], parorch: str, hardware: str) -> list[Row]:
    def merit(row: Row) -> tuple[bool, float]:
        command = [*score.command(row, parorch, True), "--hardware", hardware]
        done = subprocess.run(command, capture_output=True)
        layout = json.loads(done.stdout)[0] if done.stdout else {"fits": False, "step_ms": math.inf}
        return not layout["fits"], layout["step_ms"]

    return sorted(rows, key=merit)


def successes(rows: list[Row], parorch: str) -> dict[str, list[float]]:
    """For each way of searching, its chance of reaching each goal."""
    # No profile describes the slow network, just as a user's would not.
    hardware = f"bench/clusters/{rows[0]['cluster'].removesuffix('-slow-net')}.json"
    best = min(row["step_ms"] for row in rows if row["step_ms"])

    def good(some: list[Row], within: float) -> int:
        return sum(1 for row in some if row["step_ms"] and row["step_ms"] <= best * (1 + within))

    orders = {"tune": tuned_order, "plan's order": planned_order}
    found = {}
    for name, order_of in orders.items():
        order = order_of(rows, parorch, hardware)
        found[name] = [float(good(order[:trials], within) > 0) for trials, within in GOALS]
    found["random search"] = [
        1 - math.comb(len(rows) - good(rows, within), trials) / math.comb(len(rows), trials)
        for trials, within in GOALS
    ]
    print(f"{rows[0]['group']}, {len(rows)} layouts: tune {found['tune']}", flush=True)
    return found


def main() -> None:
    published = Path("bench/published")
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [published / "runs.jsonl", published / "slow-network.jsonl"]
    parser.add_argument("runs", nargs="*", type=Path, default=usual)
    parser.add_argument("--parorch", default="build/bin/parorch")
    options = parser.parse_args()
    with ThreadPoolExecutor(2) as pool:
        results = list(
            pool.map(lambda rows: successes(rows, options.parorch), jobs_of(options.runs))
        )
    for name in results[0]:
        for i, (trials, within) in enumerate(GOALS):
            share = sum(job[name][i] for job in results) / len(results)
            print(
                f"{name}, {trials} trials: {share:.0%} of {len(results)} jobs within {within:.0%}"
            )


if __name__ == "__main__":
    main()
