"""Time parorch's step on one GPU beside the tuned PyTorch step and the floor of torch_step.py.

For each row it also trains 20 steps in fp32, which the tuned step's losses must follow. Exits with
1 if a goal of docs/performance.md is missed. Needs torch with Triton.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
ROWS = ["125M:4:512", "1.3B:4:512", "2.7B:4:512", "1.3B:8:1024"]
LOSS_STEPS = 20

Record = dict[str, Any]


def output_of(command: list[str]) -> str:
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        sys.exit(finished.stderr)
    return finished.stdout


def run(parorch: str, row: str, *flags: str) -> Record:
    """One `parorch run`; the record gets `command_s`, the time of the whole command."""
    model, batch, seq = row.split(":")
    keys = [f"--model={model}", f"--batch={batch}", f"--seq={seq}", "--backend=cuda", "--ranks=1"]
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        record: Record = json.loads(
            output_of([parorch, "run", "--json", "--out", out, *keys, *flags])
        )
        return record | {"command_s": time.perf_counter() - start}


def loss_gap(parorch: str, row: str, tuned: Record) -> float:
    exact = run(parorch, row, "--dtype=fp32", "--warmup=0", f"--steps={LOSS_STEPS}")
    pairs = zip(tuned["loss"][:LOSS_STEPS], exact["loss"], strict=True)
    return float(max(abs(ours / theirs - 1) for ours, theirs in pairs))


def measure(parorch: str, row: str, check_loss: bool) -> tuple[float, list[str]]:
    """Prints the row; returns the ratio to the peer, and the goals that were missed."""
    first = run(parorch, row)  # It may tune, which warms the card more than the peer's start does.
    peer = json.loads(output_of([sys.executable, str(HERE / "torch_step.py"), row]))
    ours = run(parorch, row)
    step_ms, peak_gb = ours["step_ms"]["median"], ours["peak_gpu_mem_gb"]
    ratio = peer["step_ms"] / step_ms
    gap = loss_gap(parorch, row, ours) if check_loss else 0
    floor_ms = peer["matmul_ms"] + peer["adamw_ms"]
    print(
        f"{row:12} {step_ms:8.2f} {peer['step_ms']:8.2f} {floor_ms:8.2f}"
        f" {ratio:6.2f} {peak_gb:8.2f} {peer['peak_gb']:8.2f} {ours['mfu'] or 0:6.1%}"
        f" {first['command_s']:7.1f} {ours['command_s']:6.1f}"
        f" {f'{gap:.4%}' if check_loss else '-':>9}"
    )
    times = ours["breakdown"][0]["categories_ms"]
    print(" " * 13 + ", ".join(f"{name} {ms:.2f}" for name, ms in times.items() if ms), flush=True)
    goals = {
        "1.05 times the peer's speed": ratio >= 1.05,
        "the peer's memory": peak_gb <= peer["peak_gb"],
        "fp32's losses within 1%": gap <= 0.01,
    }
    return ratio, [f"{row}: {goal}" for goal, met in goals.items() if not met]


def compare_families(parorch: str) -> list[str]:
    gpt2, llama = (run(parorch, f"{model}:4:1024") for model in ("1.3B", "llama3.2-1b"))
    for record in (gpt2, llama):
        print(
            f"{record['model_size']} at 4 x 1024: {record['step_ms']['median']:.2f} ms,"
            f" MFU {record['mfu'] or 0:.1%} on an {record['gpu']}"
        )
    close = (llama["mfu"] or 0) >= (gpt2["mfu"] or 0) - 0.05
    return [] if close else ["Llama's MFU within 5 points of GPT-2's"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="MODEL:BATCH:SEQ")
    parser.add_argument("--parorch", default=str(HERE.parent / "build/bin/parorch"))
    parser.add_argument("--no-loss", action="store_true", help="leave out the slow fp32 runs")
    args = parser.parse_args()

    print(
        "row           ours ms  peer ms floor ms  ratio  ours GB  peer GB"
        "    MFU first s next s  loss gap"
    )
    results = [measure(args.parorch, row, not args.no_loss) for row in args.rows]
    mean = statistics.geometric_mean(ratio for ratio, _ in results)
    print(f"geometric mean: {mean:.2f} times as fast as the peer")
    missed = [goal for _, goals in results for goal in goals] + compare_families(args.parorch)
    if mean < 1.10:
        missed.append("1.10 times the peer's speed on the mean")
    for goal in missed:
        print("missed:", goal)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
