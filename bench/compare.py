#!/usr/bin/env python3
"""Times `parorch compare` on a 500 MB trace, beside Python's `json` loading the same file.

The trace is a real one of four steps, repeated end to end. Exits with 1 if parorch takes over 30 s
or 1 GB. Times are the processes' own CPU time, so that other work on the machine counts less.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

TRACE_BYTES = 500_000_000
GOAL_S = 30.0
GOAL_GB = 1.0
PARORCH = sys.argv[1] if len(sys.argv) > 1 else "build/bin/parorch"
SAMPLE = Path(__file__).resolve().parent.parent / "tests/data/profiles/base.json.gz"


def shifted(event: dict[str, Any], copy: int) -> dict[str, Any]:
    moved = {**event, "ts": event["ts"] + copy * 30_000}
    if "External id" in event.get("args", {}):
        moved["args"] = {**event["args"], "External id": event["args"]["External id"] + copy * 1000}
    return moved


def write_trace(path: Path) -> int:
    """Returns how often the sample is in it."""
    sample = json.loads(gzip.decompress(SAMPLE.read_bytes()))
    events = sample.pop("traceEvents")
    copies = 0
    with path.open("w") as file:
        file.write(json.dumps(sample)[:-1] + ', "traceEvents": [')
        while file.tell() < TRACE_BYTES:
            file.write("," * (copies > 0) + json.dumps([shifted(e, copies) for e in events])[1:-1])
            copies += 1
        file.write("]}")
    return copies


def measure(*command: object) -> tuple[float, float, bytes]:
    """CPU seconds, peak gigabytes and the output."""
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, words
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9, output


def main() -> int:
    met = True
    with tempfile.TemporaryDirectory() as folder:
        plain, packed = Path(folder, "trace.json"), Path(folder, "trace.json.gz")
        copies = write_trace(plain)
        with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as target:
            shutil.copyfileobj(source, target)
        load = "import json, sys; json.load(open(sys.argv[1]))"
        peer_s, peer_gb, _ = measure(sys.executable, "-c", load, plain)
        print(f"{'json.load':14} {peer_s:5.1f} s {peer_gb:5.2f} GB")
        for trace in (plain, packed):
            seconds, gigabytes, output = measure(PARORCH, "compare", SAMPLE, trace, "--json")
            matmul = next(c for c in json.loads(output)["causes"] if c["category"] == "matmul")
            assert round(matmul["b_ms"] / matmul["a_ms"]) == copies
            print(
                f"{trace.name:14} {seconds:5.1f} s {gigabytes:5.2f} GB: "
                f"{seconds / peer_s:.2f} of its time, {gigabytes / peer_gb:.2f} of its memory"
            )
            met = met and seconds < GOAL_S and gigabytes < GOAL_GB
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
