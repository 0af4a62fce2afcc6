"""Time optimizer offload on one GPU, beside the host's memory and DeepSpeed's ZeRO-Offload.

Exits with 1 if a goal of docs/offload.md is missed. Needs numpy; the deepspeed part also needs
torch, transformers, deepspeed, ninja and a C++ compiler. A goal is judged if its parts were run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parent.parent
PLAIN = "--offload optimizer --warmup 2 --steps 8"
ZENFLOW = "--offload zenflow --warmup 8 --steps 12"
# By part, each run's name and flags. The last part is not run unless it is named.
RUNS = {
    "plain": {
        "no offload": "--warmup 2 --steps 8",
        "plain": PLAIN,
        "plain, nothing overlapped": f"{PLAIN} --steps 3 --overlap=false",
    },
    "zenflow": {"zenflow": ZENFLOW, "zenflow overlap": f"{ZENFLOW} --overlap-step"},
    "binding": {
        "plain, bound": f"{PLAIN} --bind auto",
        "zenflow overlap, bound": f"{ZENFLOW} --overlap-step --bind auto",
    },
    "variants": {
        "plain, pageable": f"{PLAIN} --steps 3 --pin-memory=false",
        "plain, no graph": f"{PLAIN} --graph=false",
        "plain, clipped": f"{PLAIN} --clip 1",
        "zenflow overlap, no graph": f"{ZENFLOW} --overlap-step --graph=false",
    },
}
USUAL_PARTS = ["large", "bandwidth", "plain", "zenflow", "binding", "deepspeed"]

Record = dict[str, Any]


def memory_bandwidth() -> float:
    """The best of three streaming loops on every core, in GB/s of reads plus writes."""
    threads = len(os.sched_getaffinity(0))
    count = (1 << 28) // threads
    loops: dict[str, tuple[int, Callable[[Any, Any], object]]] = {
        "a = b": (2, lambda a, b: np.copyto(a, b)),
        "a *= x": (2, lambda a, b: np.multiply(a, np.float32(1), out=a)),
        "a += b": (3, lambda a, b: np.add(a, b, out=a)),
    }
    passes = 4

    def allocate(_: int) -> Any:
        return np.ones((2, count), np.float32)

    def stream(loop: Callable[[Any, Any], object], pair: Any) -> None:
        for _ in range(passes):
            loop(*pair)

    rates = dict.fromkeys(loops, 0.0)
    with ThreadPoolExecutor(threads) as pool:
        pairs = list(pool.map(allocate, range(threads)))
        for name, (streams, loop) in 5 * list(loops.items()):
            start = time.perf_counter()
            list(pool.map(stream, threads * [loop], pairs))
            moved = passes * streams * threads * count * 4
            rates[name] = max(rates[name], moved / (time.perf_counter() - start) / 1e9)
    figures = ", ".join(f"{rate:.1f} GB/s for {name}" for name, rate in rates.items())
    print(f"host memory on {threads} threads: {figures}", flush=True)
    return max(rates.values())


class Bench:
    def __init__(self, args: argparse.Namespace, out: Path) -> None:
        self.parorch, self.out = args.parorch, out
        self.keys = f"--model {args.model} --batch 4 --ranks 1 --backend {args.backend}".split()
        self.records: dict[str, Record] = {}

    def run(self, name: str, flags: str, *command: str) -> Record:
        """Later flags replace earlier ones."""
        words = [*self.keys, *flags.split()]
        starts = [i for i, word in enumerate(words) if word.startswith("--")]
        by_key = {words[a]: words[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)}
        folder = self.out / "-".join(name.replace(",", "").split())
        line = [self.parorch, "exec" if command else "run", "--json", "--out", str(folder)]
        line += [word for flag in by_key.values() for word in flag]
        line += ["--", *command] if command else []
        finished = subprocess.run(line, capture_output=True, text=True, check=False)
        if not finished.stdout:
            sys.exit(finished.stderr)
        record: Record = json.loads(finished.stdout)
        self.records[name] = record
        print(f"{name:28}{describe(record)} [{record['wall_s']:.0f} s]", flush=True)
        return record

    def step_ms(self, name: str) -> float:
        """Not a number if the run failed, so that its goals are missed."""
        return float((self.records[name]["step_ms"] or {}).get("median", "nan"))

    def adamw_gb_per_s(self, name: str) -> float:
        return float((self.records[name]["offload"] or [{}])[0].get("adamw_gb_per_s") or "nan")


def describe(record: Record) -> str:
    if record["status"] != "ok":
        return f"{record['status']}: {record['error']}; {record['failure']['hint']}"
    text = f"{record['step_ms']['median']:7.1f} ms, device {record['peak_gpu_mem_gb'] or 0:.1f} GB"
    if record["offload"]:
        host = record["offload"][0]
        text += f", host {host['host_gb']:.1f} GB, AdamW {host['adamw_gb_per_s']:.1f} GB/s"
        text += f" ({host['threads']} x {host['instructions']})"
    text += f", loss {record['loss'][0]:.3f} to {record['loss'][-1]:.3f}"
    if record["zenflow"]:
        times = record["zenflow"].items()
        text += "; " + ", ".join(f"{name} {ms:.0f}" for name, ms in times if ms is not None)
    return "\n    ".join([text, *record["notes"]])


def compile_peer() -> "subprocess.Popen[bytes]":
    """DeepSpeed builds its host AdamW on first use, which takes one core about a minute."""
    program = "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()"
    return subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.DEVNULL)


def judge(bench: Bench, gb_per_s: float | None) -> dict[str, bool]:
    ran, goals = bench.records.keys(), {}
    if gb_per_s and "plain" in ran:
        share = bench.adamw_gb_per_s("plain") / gb_per_s
        alone = bench.adamw_gb_per_s("plain, nothing overlapped") / gb_per_s
        text = f"{alone:.0%} of the host's bandwidth, and {share:.0%} beside the copies"
        goals[f"host AdamW reaches {text} (goal: 80% alone)"] = alone >= 0.8
    for slow, fast, goal in [
        ("deepspeed", "plain", 1.6),
        ("plain", "zenflow overlap", 1.8),
        ("plain", "plain, bound", None),
        ("zenflow overlap", "zenflow overlap, bound", None),
    ]:
        if {slow, fast} <= ran:
            ratio = bench.step_ms(slow) / bench.step_ms(fast)
            text = f"{fast} is {ratio:.2f} times as fast as {slow}"
            goals[f"{text} (goal: {goal})" if goal else text] = ratio >= (goal or 0)
    if "large" in ran:
        ends = [bench.records[name]["status"] for name in ("large, no offload", "large")]
        text = f"the large model is {ends[0]} without offload, and {ends[1]} with it"
        goals[text] = ends == ["OOM", "ok"]
    return goals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", default=USUAL_PARTS, choices=[*USUAL_PARTS, "variants"]
    )
    parser.add_argument("--parorch", default=str(ROOT / "build/bin/parorch"))
    parser.add_argument("--model", default="1.3B")
    parser.add_argument("--large", default="6.7B:45GB", metavar="MODEL:LIMIT")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--out", type=Path, help="keep the records and logs in this folder")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, args.out or Path(scratch))
        compiling = compile_peer() if "deepspeed" in args.parts else None
        if "large" in args.parts:  # Its goal has no time in it, so it can run beside the compiler.
            model, limit = args.large.rsplit(":", 1)
            large = f"--model {model} --memory-limit {limit} --warmup 1 --steps 3"
            bench.run("large, no offload", large)
            bench.run("large", f"{large} --offload optimizer")
        if compiling:
            compiling.wait()
        gb_per_s = memory_bandwidth() if "bandwidth" in args.parts else None
        for part, runs in RUNS.items():
            for name, flags in runs.items() if part in args.parts else []:
                bench.run(name, flags)
        if "deepspeed" in args.parts:
            peer = str(ROOT / "examples/train_deepspeed.py")
            flags = f"{PLAIN} --warmup 3 --strategy zero2 --timeout 240"
            bench.run("deepspeed", flags, sys.executable, peer)
    goals = judge(bench, gb_per_s)
    for goal, met in goals.items():
        print("ok:    " if met else "missed:", goal)
    sys.exit(0 if all(goals.values()) else 1)


if __name__ == "__main__":
    main()
