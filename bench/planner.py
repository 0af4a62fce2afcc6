#!/usr/bin/env python3
"""How long planning takes, whether its search finds the best, and how far off its times are."""

from __future__ import annotations

import argparse
import json
import random
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def call(parorch: str, *words: object) -> Any:
    command = [parorch, *map(str, words), "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def planning_time(parorch: str) -> None:
    for keys in (
        "--model 6.7B --ranks 8",
        "--model llama3-8b --ranks 8 --seq 131072",
        "--model llama3-70b --ranks 1024 --seq 4096",
        "--model llama3-70b --ranks 1024 --seq 4096 --global-batch 65536",
        "--model llama3-70b --ranks 1024 --seq 4096 --stack megatron",
    ):
        began = time.monotonic()
        layouts = call(parorch, "plan", *keys.split(), "--hardware", "H100")
        seconds = time.monotonic() - began
        peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
        print(f"{keys}: {len(layouts)} layouts in {seconds:.2f} s, at most {peak_mb:.0f} MB")


def search_losses(parorch: str, jobs: int) -> None:
    """On seeded jobs that the default search does not simulate whole."""
    draw = random.Random(1)
    models = [
        "1.3B",
        "2.7B",
        "6.7B",
        "llama3.2-1b",
        "llama3.2-3b",
        "qwen3-1.7b",
        "llama3-8b",
        "llama2-13b",
        "mistral-7b",
        "gemma2-2b",
        "olmoe-1b-7b",
    ]
    losses: list[float] = []
    while len(losses) < jobs:
        ranks = draw.choice([4, 8, 16])
        keys = (
            f"--model {draw.choice(models)} --ranks {ranks} --seq {draw.choice([1024, 2048, 4096])}"
        )
        keys += f" --global-batch {draw.choice([8, 16, 32])} --offload none"
        keys += f" --hardware {draw.choice(['A40', 'A100', 'L40S', 'H100'])}"
        some, every = (call(parorch, "plan", *keys.split(), *more) for more in ([], ["--all"]))
        if len(some) == len(every) or not every[0]["fits"]:
            continue
        losses.append(some[0]["step_ms"] / every[0]["step_ms"] - 1 if some[0]["fits"] else 1)
        print(f"{keys}: {len(some)} of {len(every)} simulated, {losses[-1]:+.2%}", flush=True)
    print(f"{sum(loss <= 0.01 for loss in losses)} of {jobs} within 1%; worst {max(losses):+.2%}")


def errors(parorch: str, folder: Path, backend: str) -> None:
    profile = folder / "hardware.json"
    began = time.monotonic()
    call(parorch, "probe", "--backend", backend, "--out", folder / "probe", "--output", profile)
    print(f"the probe took {time.monotonic() - began:.0f} s")
    sweep = ROOT / "sweeps" / f"planner-{backend}.json"
    found = []
    for record in call(parorch, "sweep", sweep, "--hardware", profile, "--out", folder / "sweep"):
        name = "{model_size} {strategy} {batch_size} x {seq_len}".format(**record)
        prediction = record["prediction"]
        if prediction["step_error"] is None:
            print(f"{name}: {record['status']}, timing {record['timing']}")
            continue
        found.append(abs(prediction["step_error"]))
        print(
            f"{name}: {record['step_ms']['median']:.2f} ms, {prediction['step_error']:+.1%};"
            f" {record['device_gb']:.2f} GB, {prediction['device_gb'] - record['device_gb']:+.2f}"
        )
    if found:
        print(f"{len(found)} configs: mean {sum(found) / len(found):.1%}, worst {max(found):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "search", "cpu", "cuda"])
    parser.add_argument("--jobs", type=int, default=50, help="for search")
    parser.add_argument("--parorch", default=str(ROOT / "build/bin/parorch"))
    parser.add_argument("--out", type=Path, help="a folder in which to keep profile and records")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if arguments.what == "time":
            planning_time(arguments.parorch)
        elif arguments.what == "search":
            search_losses(arguments.parorch, arguments.jobs)
        else:
            errors(arguments.parorch, folder, arguments.what)


if __name__ == "__main__":
    main()
