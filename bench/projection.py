#!/usr/bin/env python3
"""Holds projections of unchanged scripts against the same jobs on 4 real ranks that share one GPU.

It needs PyTorch, transformers, accelerate, DeepSpeed and Megatron-core. Shared ranks say nothing of
speed, so only memory is compared. Then it times the projection of two large jobs.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parents[1] / "examples/unchanged"
OWN = "--launcher own"
# Keys, launcher, script.
JOBS = {
    "fsdp2": (OWN, "torchrun", "fsdp2.py"),
    "zero2": ("", "python3", "deepspeed_zero.py --stage 2"),
    "zero3": (OWN, "deepspeed --num_gpus 4 --master_port 14003", "deepspeed_zero.py --stage 3"),
    "megatron": ("--tp 2 --pp 2", "python3", "megatron_core.py --tp 2 --pp 2 --accumulate 4"),
    "trainer": (
        OWN,
        "accelerate launch --multi_gpu --num_processes 4 --main_process_port 14005",
        "trainer.py --fsdp",
    ),
}
LARGE = {
    "8b": ("--ranks 8", "python3", "fsdp2.py --size 8b --seq 4096"),
    "70b": ("--ranks 64", "python3", "fsdp2.py --size 70b --seq 4096 --recompute"),
}
TOLERANCE = 0.01


def execute(options: argparse.Namespace, name: str, job: tuple[str, ...], more: str) -> Any:
    keys, launcher, script = job
    out = options.out / name
    command = [options.parorch, "exec", "--json", "--out", str(out), "--timeout", "300"]
    file, *flags = script.split()
    command += [*f"{keys} {more} -- {launcher}".split(), str(SCRIPTS / file), *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    record = json.loads(done.stdout)
    record["logs"] = out / record["logs"]
    return record


def own_peak(log: Path) -> int:
    """What the script itself printed last."""
    return int(re.findall(r"peak (\d+) bytes", log.read_text())[-1])


def compare(options: argparse.Namespace, name: str) -> bool:
    def both(label: str, keys: str) -> list[Any]:
        return [
            execute(options, f"{name}-{label}{way}", JOBS[name], f"--ranks 4 {keys} {way}")
            for way in ("--measure", "--project")
        ]

    real, projected = both("fits", "--warmup 2 --steps 2")
    if (real["status"], projected["status"]) != ("ok", "ok"):
        print(f"{name}: real ranks: {real['error']}; projected: {projected['error']}")
        return False
    good = True
    ran = [(rank, peak) for rank, peak in enumerate(projected["figures"]["peak_bytes"]) if peak]
    for rank, peak in ran:
        truth = own_peak(real["logs"] / f"rank{rank}.log")
        measured = real["figures"]["peak_bytes"][rank]
        good = good and max(abs(peak / truth - 1), abs(measured / truth - 1)) < TOLERANCE
        print(
            f"{name}, rank {rank}: {truth:,} bytes by its own count, measured {measured:,}, "
            f"projected {peak:,} ({peak / truth - 1:+.3%})"
        )
    # With CUDA's and NCCL's share, this leaves less than the tensors take.
    limit_gb = real["peak_gpu_mem_gb"] + 0.9
    outcomes = [
        r["status"] for r in both("oom", f"--warmup 2 --steps 2 --memory-limit {limit_gb}GB")
    ]
    print(f"{name}, on a card of {limit_gb:.2f} GB: {outcomes[0]}, and projected {outcomes[1]}")
    return good and outcomes == ["OOM", "OOM"]


def time_large(options: argparse.Namespace, name: str) -> bool:
    start = time.monotonic()
    record = execute(options, name, LARGE[name], "--project --batch 1 --seq 4096")
    text = record["error"] or (
        f"{record['step_ms']['median']:.0f} ms a step (projected), "
        f"{record['peak_gpu_mem_gb']:.1f} GB allocated, {record['device_gb']:.1f} GB in all"
    )
    print(f"{name} on {record['num_gpus']} ranks, in {time.monotonic() - start:.0f} s: {text}")
    return bool(record["status"] == "ok")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS, *LARGE], help=" ".join([*JOBS, *LARGE]))
    parser.add_argument("--parorch", default="build/bin/parorch")
    parser.add_argument("--out", type=Path, default=Path("results/projection"))
    parser.add_argument("--at-once", type=int, default=1, help="comparisons side by side")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.at_once) as pool:
        good = list(pool.map(lambda n: compare(options, n), [n for n in options.jobs if n in JOBS]))
    good += [time_large(options, name) for name in options.jobs if name in LARGE]
    sys.exit(not all(good))


if __name__ == "__main__":
    main()
