#!/usr/bin/env python3
"""How long planning takes, and how far its step times are from measured ones on this machine."""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def call(parorch: str, *words: object) -> Any:
    command = [parorch, *map(str, words), "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def planning_time(parorch: str, folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(LLAMA_70B))
    for name, model, ranks, seq in [("6.7B", "6.7B", 8, 512), ("Llama 70B", folder, 1024, 4096)]:
        began = time.monotonic()
        keys = ["--model", model, "--ranks", ranks, "--seq", seq, "--hardware", "H100"]
        layouts = call(parorch, "plan", *keys)
        seconds = time.monotonic() - began
        peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
        print(f"{name} on {ranks}: {len(layouts)} layouts in {seconds:.2f} s, {peak_mb:.0f} MB")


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
    parser.add_argument("what", choices=["time", "cpu", "cuda"])
    parser.add_argument("--parorch", default=str(ROOT / "build/bin/parorch"))
    parser.add_argument("--out", type=Path, help="a folder in which to keep profile and records")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if arguments.what == "time":
            planning_time(arguments.parorch, folder)
        else:
            errors(arguments.parorch, folder, arguments.what)


if __name__ == "__main__":
    main()
