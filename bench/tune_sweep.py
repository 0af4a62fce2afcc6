#!/usr/bin/env python3
"""Holds `parorch tune` against a full sweep of the same layouts, which times both winners.

On two CPU ranks it does so for the built-in worker, and for an unchanged script, which needs
PyTorch, transformers and accelerate. With --project, it runs FSDP2 on a GPU as one rank of 8.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# The script's own `--size tiny`.
MODEL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
JOB = {"backend": "cpu", "ranks": 2, "global_batch": 32, "seq": 128, "warmup": 2, "steps": 8}


def cpu_sweeps(model: Path) -> dict[str, Any]:
    layouts = [{"strategy": f"zero{stage}"} for stage in (0, 1, 2, 3)]
    script = [sys.executable, str(ROOT / "examples/unchanged/trainer.py"), "--size", "tiny"]
    script += ["--seq", "{seq}", "--micro-batch", "{micro_batch}", "--accumulate", "{microbatches}"]
    return {
        "built-in": {
            "defaults": {**JOB, "model": "tiny"},
            "matrix": {
                "layout": [*layouts, {"tp": 2}, {"pp": 2}],
                "micro_batch": [1, 4, 16],
                "recompute": ["none", "full"],
            },
        },
        "script": {
            "defaults": {
                **JOB,
                "model": str(model),
                "stack": "fsdp",
                "measure": True,
                "command": [*script, "{recompute?--recompute}"],
            },
            "matrix": {"micro_batch": [1, 2, 4, 8, 16], "recompute": ["none", "full"]},
        },
    }


def projected_sweep(python: list[str]) -> dict[str, Any]:
    script = [*python, str(ROOT / "examples/unchanged/fsdp2.py"), "--config", "{model}"]
    script += ["--seq", "{seq}", "--micro-batch", "{micro_batch}", "--accumulate", "{microbatches}"]
    job = {"ranks": 8, "global_batch": 32, "seq": 1024, "warmup": 2, "steps": 3}
    return {
        "defaults": {
            **job,
            "model": str(ROOT / "bench/models/qwen2.5-0.5b.json"),
            "stack": "fsdp",
            "measure": True,
            "command": [*script, "--stage", "{stage}", "{recompute?--recompute}"],
        },
        "matrix": {
            "layout": [{"strategy": f"zero{s}", "params": {"stage": s}} for s in (2, 3)],
            "micro_batch": [1, 2, 4],
            "recompute": ["none", "full"],
        },
    }


def compare(parorch: str, kind: str, sweep: dict[str, Any], folder: Path, *flags: str) -> None:
    file = folder / f"{kind}.json"
    file.write_text(json.dumps(sweep))
    tuned, swept = (
        json.loads(
            subprocess.check_output(
                [parorch, verb, file, "--json", "--out", folder / kind / verb, *flags],
                stderr=subprocess.DEVNULL,
            )
        )
        for verb in ("tune", "sweep")
    )
    times = {record["id"]: record["step_ms"] for record in swept if record["status"] == "ok"}
    best = min(times.values(), key=lambda ms: ms["median"])
    found = times[tuned["best"]["id"]]
    print(
        f"{kind}: {len(tuned['trials'])} trials for {len(swept)} layouts; "
        f"tune's winner takes {found['median']:.1f} ms, "
        f"and the sweep's {best['median']:.1f} ({best['min']:.1f} to {best['max']:.1f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parorch", default=str(ROOT / "build/bin/parorch"))
    parser.add_argument("--project", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(MODEL))
        sweeps = (
            {"projected FSDP2": projected_sweep([sys.executable])}
            if args.project
            else cpu_sweeps(folder / "config.json")
        )
        for kind, sweep in sweeps.items():
            compare(args.parorch, kind, sweep, folder, *["--project"] * args.project)


if __name__ == "__main__":
    main()
