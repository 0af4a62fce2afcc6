#!/usr/bin/env python3
"""What the orchestrator itself costs: time added to a 4-rank config, and memory under a flood.

bench/orchestrator.py [PARORCH]      exits with 1 if a goal is missed
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

RANKS = 4
CONFIGS = 40
ROUNDS = 5
FLOOD_BYTES = 10**9
GOAL_MS = 50
GOAL_MB = 100


def median_ms(action: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        action()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times)


def start_directly() -> None:
    """The peer: the same ranks, with nothing around them."""
    for _ in range(CONFIGS):
        for rank in [subprocess.Popen(["true"]) for _ in range(RANKS)]:
            rank.wait()


def sweep(parorch: str, configs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "sweep.json")
        defaults = {"ranks": RANKS, "command": ["true"]}
        file.write_text(json.dumps({"defaults": defaults, "matrix": {"seed": [*range(configs)]}}))
        command = [parorch, "sweep", str(file), "--strict", "--out", f"{folder}/out"]
        subprocess.run(command, check=True, capture_output=True)


def peak_mb(pid: int) -> float:
    """Of a process, or 0 once it has gone."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    except (OSError, IndexError):
        return 0


def flood(parorch: str, source: str) -> tuple[float, float, float]:
    """Seconds, the peak MB of parorch and its keeper together, and the MB left on disk."""
    with tempfile.TemporaryDirectory() as folder:
        keeper = Path(folder, "keeper")
        script = f'echo $PPID >"$0"; {source} | head -c {FLOOD_BYTES // RANKS}'
        command = [parorch, "exec", "--ranks", str(RANKS), "--out", f"{folder}/out", "--"]
        peaks: dict[int, float] = {}
        start = time.perf_counter()
        with subprocess.Popen(
            [*command, "sh", "-c", script, str(keeper)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as run:
            while run.poll() is None:
                keepers = keeper.read_text().split() if keeper.exists() else []
                for pid in [run.pid, *map(int, keepers)]:
                    peaks[pid] = max(peaks.get(pid, 0), peak_mb(pid))
                time.sleep(0.02)
        if run.returncode != 0:
            raise SystemExit(f"the flood ended with exit code {run.returncode}")
        disk = sum(file.stat().st_size for file in Path(folder).rglob("*")) / 1e6
        return time.perf_counter() - start, sum(peaks.values()), disk


def main() -> int:
    default = Path(__file__).resolve().parent.parent / "build/bin/parorch"
    parorch = sys.argv[1] if len(sys.argv) > 1 else str(default)
    direct_ms = median_ms(start_directly) / CONFIGS
    one_ms = median_ms(lambda: sweep(parorch, 1))
    each_ms = (median_ms(lambda: sweep(parorch, CONFIGS + 1)) - one_ms) / CONFIGS
    added_ms = each_ms - direct_ms
    print(f"{RANKS} ranks of `true`: {direct_ms:.1f} ms started directly")
    print(f"  as a config of a sweep {each_ms:.1f} ms: {added_ms:.1f} ms more (goal {GOAL_MS})")
    print(f"  as a whole command, with its look at the machine, {one_ms:.1f} ms")
    met = added_ms < GOAL_MS
    for name, source in {
        "log lines": "yes 'step 1200 | loss 3.2174 | lr 1e-4 | 412.07 ms | mfu 33.1%'",
        "one endless line": "cat /dev/zero",
    }.items():
        seconds, memory_mb, disk_mb = flood(parorch, source)
        print(
            f"{FLOOD_BYTES / 1e9:g} GB of {name}: {seconds:.1f} s, "
            f"{memory_mb:.0f} MB of memory (goal {GOAL_MB}), {disk_mb:.0f} MB on disk"
        )
        met = met and memory_mb < GOAL_MB
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
