"""Time parorch's step on one GPU beside a tuned PyTorch step.

A row that names a config.json is trained with clipping, beside modern_step.py. One that names a
size of GPT-2 is trained without, beside torch_step.py, and also for 20 steps in fp32, whose losses
it must follow. Exits with 1 if a goal of docs/performance.md is missed. Needs torch with Triton,
and torchao for fp8.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
ROWS = [
    f"{HERE}/models/{row}"
    for row in (
        "llama3.2-1b.json:4:4096",
        "llama3-8b-8-layers.json:2:8192",
        "llama3-8b-8-layers.json:1:2048",
        "qwen3-1.7b.json:2:4096",
        "llama3-8b-8-layers.json:2:8192:fp8",
        "qwen3-30b-a3b-4-layers.json:4:4096",
    )
]
GPT2_ROWS = ["125M:4:512", "1.3B:4:512", "2.7B:4:512", "1.3B:8:1024"]
LOSS_STEPS = 20

Record = dict[str, Any]


def output_of(command: list[str]) -> str:
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        sys.exit(finished.stderr)
    return finished.stdout


def run(parorch: str, row: str, *flags: str) -> Record:
    model, batch, seq, *dtype = row.split(":")
    flags += tuple(f"--dtype={name}" for name in dtype)
    keys = [f"--model={model}", f"--batch={batch}", f"--seq={seq}", "--backend=cuda", "--ranks=1"]
    with tempfile.TemporaryDirectory() as out:
        record: Record = json.loads(
            output_of([parorch, "run", "--json", "--out", out, *keys, *flags])
        )
        return record


def loss_gap(parorch: str, row: str, tuned: Record) -> float:
    exact = run(parorch, row, "--dtype=fp32", "--warmup=0", f"--steps={LOSS_STEPS}")
    pairs = zip(tuned["loss"][:LOSS_STEPS], exact["loss"], strict=True)
    return float(max(abs(ours / theirs - 1) for ours, theirs in pairs))


def is_gpt2(row: str) -> bool:
    return ".json:" not in row


def measure(parorch: str, row: str, check_loss: bool) -> tuple[float, list[str]]:
    """Prints the row; returns the ratio to the peer, and the goals that were missed."""
    gpt2 = is_gpt2(row)
    # The peer's learning rate, since the routing, and so the work, follows the weights.
    flags = [] if gpt2 else ["--clip=1", "--lr=1e-5", "--routing=learned"]
    run(parorch, row, *flags, "--steps=1")  # It may tune, which warms the card.
    script = HERE / ("torch_step.py" if gpt2 else "modern_step.py")
    peer = json.loads(output_of([sys.executable, str(script), row]))
    ours = run(parorch, row, *flags)
    step_ms, peak_gb = ours["step_ms"]["median"], ours["peak_gpu_mem_gb"]
    ratio = peer["step_ms"] / step_ms
    floor_ms = peer["matmul_ms"] + peer["adamw_ms"] if gpt2 else peer["floor_ms"]
    name = Path(row).name
    print(
        f"{name:36} {step_ms:8.2f} {peer['step_ms']:8.2f} {floor_ms:8.2f} {ratio:6.3f}"
        f" {peak_gb:8.2f} {peer['peak_gb']:8.2f} {ours['mfu'] or 0:6.1%}"
    )
    times = ours["breakdown"][0]["operations"]
    print("   ", ", ".join(f"{t['operation']} {t['ms']:.1f}" for t in times if t["ms"] >= 0.1))
    goal = 1.05 if gpt2 else 1.1 if row.endswith(":fp8") or ours.get("max_expert_load") else 1.04
    goals = {
        f"{goal} times the peer's speed": ratio >= goal,
        "the peer's memory": peak_gb <= peer["peak_gb"],
        "fp32's losses within 1%": not (gpt2 and check_loss)
        or loss_gap(parorch, row, ours) <= 0.01,
    }
    return ratio, [f"{name}: {goal}" for goal, met in goals.items() if not met]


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
    parser.add_argument(
        "rows", nargs="*", default=ROWS + GPT2_ROWS, metavar="MODEL:BATCH:SEQ[:fp8]"
    )
    parser.add_argument("--parorch", default=str(HERE.parent / "build/bin/parorch"))
    parser.add_argument("--no-loss", action="store_true", help="leave out the slow fp32 runs")
    args = parser.parse_args()

    print(f"{'row':36}  ours ms  peer ms floor ms  ratio  ours GB  peer GB    MFU")
    results = {row: measure(args.parorch, row, not args.no_loss) for row in args.rows}
    missed = [goal for _, goals in results.values() for goal in goals]
    if gpt2_ratios := [ratio for row, (ratio, _) in results.items() if is_gpt2(row)]:
        mean = statistics.geometric_mean(gpt2_ratios)
        print(f"GPT-2's geometric mean: {mean:.2f} times as fast as the peer")
        missed += compare_families(args.parorch)
        if mean < 1.10:
            missed.append("1.10 times the peer's speed on GPT-2's mean")
    for goal in missed:
        print("missed:", goal)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
