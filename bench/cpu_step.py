"""Time parorch's CPU step against transformers' GPT-2 with fused AdamW, in fp32 on the same cores.

The two take turns, so that a machine whose speed wanders treats them alike. Exits with 1 if parorch
is the slower. Needs torch and transformers.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

WARMUP = 2


def run_parorch(args: argparse.Namespace) -> dict[str, Any]:
    keys = {"model": "125M", "backend": "cpu", "ranks": 1, "warmup": WARMUP}
    keys |= {name: getattr(args, name) for name in ("batch", "seq", "steps", "threads")}
    flags = [f"--{name}={value}" for name, value in keys.items() if value is not None]
    with tempfile.TemporaryDirectory() as out:
        command = [args.parorch, "run", "--json", "--out", out, *flags]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        sys.exit(finished.stderr)
    record: dict[str, Any] = json.loads(finished.stdout)
    return record


def peer_step(batch: int, seq: int) -> Callable[[], float]:
    """Returns a function that trains one step and gives its time in ms."""
    config = transformers.GPT2Config(
        n_positions=seq,
        activation_function="gelu_pytorch_tanh",  # One kernel, where the default takes several.
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
        use_cache=False,
    )
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> float:
        ids = torch.randint(config.vocab_size, (batch, seq + 1))
        start = time.perf_counter()
        logits = model(input_ids=ids[:, :-1]).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return 1000 * (time.perf_counter() - start)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parorch", default=Path(__file__).parents[1] / "build/bin/parorch")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--threads", type=int, help="default: the usable cores")
    parser.add_argument("--steps", type=int, default=4, help="timed steps a turn")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()

    step = peer_step(args.batch, args.seq)
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(args.turns):
        record = run_parorch(args)
        ours += record["step_ms"]["samples"]
        torch.set_num_threads(record["config"]["threads"])
        theirs += [step() for _ in range(WARMUP + args.steps)][WARMUP:]

    cpu, threads = record["machine"]["cpu"], record["config"]["threads"]
    print(f"125M, {args.batch} x {args.seq}, fp32, {threads} threads of {cpu}; ms a step")
    peer = f"transformers {transformers.__version__}, torch {torch.__version__}"
    for name, times in (("parorch", ours), (peer, theirs)):
        print(f"{statistics.median(times):8.0f}  ({min(times):.0f} to {max(times):.0f})  {name}")
    ratio = statistics.median(theirs) / statistics.median(ours)
    print(f"parorch is {ratio:.2f} times as fast")
    sys.exit(0 if ratio >= 1 else 1)


if __name__ == "__main__":
    main()
