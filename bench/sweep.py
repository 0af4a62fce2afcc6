#!/usr/bin/env python3
"""Times `parorch sweep --list` on 100,000 configs, and the refusal of files past the limits.

The peer is Python's `json` writing the listed configs. Exits with 1 if a listing takes over 2 s or
a refusal over 1 s. Times are CPU time, so that other work on the machine counts less.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARORCH = sys.argv[1] if len(sys.argv) > 1 else "build/bin/parorch"
LARGE = {
    "defaults": {"ranks": 4},
    "matrix": {
        "model": ["125M", "1.3B", "2.7B", "6.7B", "10B"],
        "layout": [{"strategy": "zero0"}, {"strategy": "zero3"}, {"tp": 4}, {"tp": 2, "pp": 2}],
        "batch": list(range(1, 11)),
        "seq": list(range(128, 1281, 128)),
        "seed": list(range(50)),
    },
}
THOUSAND = list(range(1, 1001))
HUGE = {"matrix": dict.fromkeys(("seed", "steps", "batch", "seq"), THOUSAND)}
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
REFUSED = {
    "10^12 configs": ("sweep", json.dumps(HUGE)),
    "2 million included": ("sweep", json.dumps({"include": [{}] * 2_000_000})),
    "17 MB": ("sweep", " " * 17_000_000),
    "a million levels": ("sweep", "[" * 1_000_000),
    "2^40 by aliases": ("comm", ALIASES),
}


def listing(command: str, text: str, *flags: str) -> tuple[float, int, bytes]:
    """CPU seconds, the exit code and the output."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "input")
        file.write_text(text)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        words = [PARORCH, command, str(file), "--list", *flags]
        run = subprocess.run(words, capture_output=True, check=False)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return sum(after[:2]) - sum(before[:2]), run.returncode, run.stdout


def main() -> int:
    text_s, _, text = listing("sweep", json.dumps(LARGE))
    json_s, _, output = listing("sweep", json.dumps(LARGE), "--json")
    configs = json.loads(output)
    assert len(configs) == 100_000
    assert text.endswith(b"100000 configs\n")
    start = time.process_time()
    json.dumps(configs)
    peer_s = time.process_time() - start
    for name, seconds in (("--list", text_s), ("--list --json", json_s)):
        print(f"{name:20} {seconds:.2f} s, {seconds / peer_s:.2f} of Python's {peer_s:.2f} s")
    met = max(text_s, json_s) < 2
    for name, (command, content) in REFUSED.items():
        seconds, exit_code, _ = listing(command, content)
        print(f"{name:20} {seconds:.2f} s to exit {exit_code}")
        met = met and seconds < 1 and exit_code == 2
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
