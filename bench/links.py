#!/usr/bin/env python3
"""How far the link model's times are from published ones. Build the target bench-links first."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
Row = dict[str, Any]

# By folder in github.com/ai-dynamo/aiconfigurator: NCCL's version, and our nearest profile.
NCCL_TESTS = {
    "a100_sxm": ("2.27.3", "A100"),
    "h100_sxm": ("2.29.2", "H100"),
    "h200_sxm": ("2.29.2", "H200"),
    "b200_sxm": ("2.29.2", "B200"),
    "gb200": ("2.29.2", "GB200"),
    "rtx_pro_6000_server": ("2.29.2", "H100-PCIe"),
    "l40s": ("2.27.3", "L40S"),
}


def published_rows() -> list[Row]:
    rows = list(map(json.loads, (BENCH / "published/links.jsonl").read_text().splitlines()))
    for row in rows:
        passes = 2 if row["collective"] == "all-reduce" else 1
        sent_bytes = passes * row["bytes"] * (row["ranks"] - 1) / row["ranks"]
        row["ms"] = sent_bytes / row["busbw_gb_per_s"] / 1e6
        row["hardware"] = str(BENCH / "clusters" / f"{row['cluster']}.json")
        # These pass lists of tensors, so their times include copies that the model leaves out.
        row["set"] = row["cluster"] + (" all-reduce" if passes == 2 else " gather, scatter")
    return rows


def nccl_tests_rows(checkout: Path) -> list[Row]:
    import pyarrow.parquet

    rows = []
    for system, (version, profile) in NCCL_TESTS.items():
        file = next(checkout.glob(f"**/data/{system}/comm/nccl/{version}/nccl_perf.parquet"))
        for timed in pyarrow.parquet.read_table(file).to_pylist():
            size = 2 * timed["message_size"]
            if timed["nccl_dtype"] != "half" or not 2**20 <= size <= 2**30:
                continue
            collective = timed["op_name"].replace("_", "-").replace("alltoall", "all-to-all")
            row = {"collective": collective, "ranks": timed["num_gpus"], "nodes": 1, "bytes": size}
            rows.append({**row, "ms": timed["latency"], "hardware": profile, "set": system})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="build/bin/bench-links", help="the built program")
    parser.add_argument(
        "--nccl-tests", type=Path, help="a checkout of ai-dynamo/aiconfigurator; needs pyarrow"
    )
    parser.add_argument("--rows", action="store_true", help="print each row too")
    args = parser.parse_args()
    rows = published_rows() + (nccl_tests_rows(args.nccl_tests) if args.nccl_tests else [])
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    done = subprocess.run([args.model], input=lines, text=True, stdout=subprocess.PIPE, check=True)
    errors = defaultdict(list)
    for row, ms in zip(rows, map(float, done.stdout.split()), strict=True):
        errors[row["set"]].append(ms / row["ms"] - 1)
        if args.rows:
            what = f"{row['set']}: {row['collective']} of {row['bytes'] >> 20} MiB"
            print(f"{what} on {row['ranks']} takes {row['ms']:.3f} ms, predicted {ms:.3f}")
    print(f"{'times of':34} rows   bias  median     p90   worst")
    for name, signed in errors.items():
        sizes = sorted(map(abs, signed))
        figures = [statistics.median(sizes), sizes[math.ceil(0.9 * len(sizes)) - 1], sizes[-1]]
        print(
            f"{name:34} {len(sizes):4} {statistics.median(signed):+6.0%}",
            *(f"{figure:7.0%}" for figure in figures),
        )


if __name__ == "__main__":
    main()
