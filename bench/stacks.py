#!/usr/bin/env python3
"""Measures transformers' models under FSDP2 and DeepSpeed, and holds `plan --stack` against that.

`measure` runs each job as one rank of many on this GPU, with its collectives modelled, and appends
a row to the file. `score` needs no GPU. A profile may be fitted only to the jobs marked `fit`.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
ROWS = ROOT / "bench/projected_runs.jsonl"
SCRIPTS = {"fsdp": "fsdp2.py", "deepspeed": "deepspeed_zero.py"}


class Job(NamedTuple):
    stack: str
    model: str
    ranks: int
    stage: int
    micro_batch: int
    seq: int
    microbatches: int = 1
    recompute: bool = False
    fit: bool = False

    def keys(self) -> dict[str, Any]:
        return {
            "ranks": self.ranks,
            "strategy": f"zero{self.stage}",
            "micro_batch": self.micro_batch,
            "global_batch": self.ranks * self.micro_batch * self.microbatches,
            "seq": self.seq,
            "recompute": "full" if self.recompute else "none",
        }


JOBS = [
    Job("fsdp", "qwen2.5-0.5b", 8, 3, 1, 512, fit=True),
    Job("fsdp", "granite-2b", 8, 2, 2, 2048, fit=True),
    Job("fsdp", "qwen3-8b", 16, 3, 1, 4096, recompute=True, fit=True),
    Job("fsdp", "olmo2-7b", 8, 3, 1, 1024, fit=True),
    Job("deepspeed", "qwen2.5-0.5b", 8, 1, 4, 2048, fit=True),
    Job("deepspeed", "granite-2b", 8, 2, 1, 1024, fit=True),
    Job("deepspeed", "smollm3-3b", 16, 3, 1, 1024, fit=True),
    Job("deepspeed", "qwen2.5-7b", 8, 3, 1, 4096, recompute=True, fit=True),
    Job("fsdp", "qwen2.5-0.5b", 4, 2, 8, 1024, microbatches=2),
    Job("fsdp", "qwen2.5-0.5b", 32, 3, 1, 16384, recompute=True),
    Job("fsdp", "granite-2b", 64, 3, 1, 1024),
    Job("fsdp", "granite-2b", 2, 3, 4, 2048, recompute=True),
    Job("fsdp", "smollm3-3b", 8, 3, 1, 8192),
    Job("fsdp", "smollm3-3b", 4, 2, 1, 1024, microbatches=2),
    Job("fsdp", "phi3-mini", 8, 3, 4, 1024),
    Job("fsdp", "olmo2-7b", 32, 2, 1, 2048),
    Job("fsdp", "qwen2.5-7b", 8, 3, 1, 4096),
    Job("fsdp", "qwen3-8b", 8, 3, 1, 2048),
    Job("fsdp", "qwen2.5-7b", 4, 3, 2, 1024, recompute=True),
    Job("deepspeed", "qwen2.5-0.5b", 4, 2, 2, 4096, microbatches=2),
    Job("deepspeed", "qwen2.5-0.5b", 32, 3, 2, 1024),
    Job("deepspeed", "qwen2.5-0.5b", 2, 1, 1, 1024, microbatches=4),
    Job("deepspeed", "qwen2.5-0.5b", 16, 2, 1, 16384, recompute=True),
    Job("deepspeed", "granite-2b", 8, 3, 4, 2048),
    Job("deepspeed", "granite-2b", 4, 1, 2, 2048),
    Job("deepspeed", "smollm3-3b", 8, 2, 2, 2048, recompute=True),
    Job("deepspeed", "smollm3-3b", 4, 3, 1, 4096),
    Job("deepspeed", "phi3-mini", 8, 3, 4, 1024, recompute=True),
    Job("deepspeed", "olmo2-7b", 16, 3, 1, 2048),
    Job("deepspeed", "qwen3-8b", 8, 3, 1, 2048),
]


def flags(model: str, stack: str, keys: dict[str, Any]) -> list[str]:
    words = ["--model", str(ROOT / "bench/models" / f"{model}.json"), "--stack", stack, "--json"]
    return words + [f"--{key}={value}" for key, value in keys.items()]


def measure(job: Job, parorch: str, out: Path, python: list[str]) -> dict[str, Any]:
    """A row as bench/published has them, and `device_gb`."""
    script = [*python, str(ROOT / "examples/unchanged" / SCRIPTS[job.stack]), "--config"]
    script += [str(ROOT / "bench/models" / f"{job.model}.json")]
    script += f"--stage {job.stage} --seq {job.seq} --micro-batch {job.micro_batch}".split()
    script += ["--accumulate", str(job.microbatches), *["--recompute"] * job.recompute]
    command = [parorch, "exec", "--project", "--out", str(out), "--warmup", "2", "--steps", "2"]
    command += [*flags(job.model, job.stack, job.keys()), "--", *script]
    done = subprocess.run(command, capture_output=True, text=True)
    record = json.loads(done.stdout) if done.stdout else {"error": done.stderr}
    if record.get("status") != "ok":
        raise RuntimeError(f"{job}: {record['error']}")
    return {
        "stack": job.stack,
        "model": job.model,
        "hardware": record["projection"]["hardware"],
        "keys": job.keys(),
        "fit": job.fit,
        "step_ms": round(record["step_ms"]["median"], 1),
        "allocated_gb": round(record["peak_gpu_mem_gb"], 2),
        "peak_gb": round(record["figures"]["peak_reserved_bytes"][0] / 1e9, 2),
        "device_gb": round(record["device_gb"], 2),
    }


def load(rows: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in rows.read_text().splitlines()]


def errors_of(row: dict[str, Any], parorch: str) -> tuple[float, float]:
    """The prediction's, in time and in memory, as parts of the measurement."""
    command = [parorch, "plan", *flags(row["model"], row["stack"], row["keys"])]
    command += ["--hardware", row["hardware"], "--shard-ranks", "all", "--offload", "none"]
    layout = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[0]
    return layout["step_ms"] / row["step_ms"] - 1, layout["device_gb"] / row["device_gb"] - 1


def score(rows: list[dict[str, Any]], parorch: str) -> None:
    errors: dict[tuple[str, bool], list[tuple[float, float]]] = {}
    for row in rows:
        time, memory = errors_of(row, parorch)
        errors.setdefault((row["stack"], row["fit"]), []).append((time, memory))
        print(
            f"{row['stack']} {row['model']} {' '.join(map(str, row['keys'].values()))}: "
            f"{row['step_ms']} ms (projected) {time:+.0%}, {row['device_gb']} GB {memory:+.0%}"
        )
    for (stack, fit), pairs in sorted(errors.items()):
        time, memory = (statistics.mean(abs(pair[i]) for pair in pairs) for i in (0, 1))
        print(
            f"{stack}, {len(pairs)} jobs {'to fit to' if fit else 'left out'}: "
            f"mean error {time:.1%} in time, {memory:.1%} in memory"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["measure", "score"])
    parser.add_argument("--rows", type=Path, default=ROWS)
    parser.add_argument("--parorch", default=str(ROOT / "build/bin/parorch"))
    parser.add_argument("--out", type=Path, default=Path("results/stacks"))
    options = parser.parse_args()
    if options.what == "score":
        score(load(options.rows), options.parorch)
        return
    for job in JOBS:
        row = measure(job, options.parorch, options.out, [sys.executable])
        with options.rows.open("a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
