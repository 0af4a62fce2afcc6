"""Time a mixture of experts on one GPU beside the tuned PyTorch step of modern_step.py.

Both clip, route by their routers, and drop no token. Exits with 1 if a goal of
docs/performance.md is missed. Needs torch with Triton.
"""

import argparse
import json
import sys

from gpu_step import HERE, output_of, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = f"{HERE}/models/qwen3-30b-a3b-4-layers.json:4:4096"
    parser.add_argument("row", nargs="?", default=usual, metavar="CONFIG.json:BATCH:SEQ")
    parser.add_argument("--parorch", default=str(HERE.parent / "build/bin/parorch"))
    args = parser.parse_args()

    # The peer's learning rate, since the routing, and so the work, follows the weights.
    flags = ["--clip=1", "--routing=learned", "--lr=1e-5"]
    run(args.parorch, args.row, *flags)  # It may tune, which warms the card.
    peer = json.loads(output_of([sys.executable, str(HERE / "modern_step.py"), args.row]))
    ours = run(args.parorch, args.row, *flags)
    step_ms, peak_gb = ours["step_ms"]["median"], ours["peak_gpu_mem_gb"]
    print(f"parorch {step_ms:7.1f} ms {peak_gb:6.2f} GB on an {ours['gpu']}")
    print(f"PyTorch {peer['step_ms']:7.1f} ms {peer['peak_gb']:6.2f} GB")
    times = [(each["operation"], each["ms"]) for each in ours["breakdown"][0]["operations"]]
    print(", ".join(f"{name} {ms:.1f}" for name, ms in times if ms >= 0.1))
    print(f"{peer['step_ms'] / step_ms:.3f} times as fast")
    sys.exit(0 if peer["step_ms"] >= 1.1 * step_ms and peak_gb < peer["peak_gb"] else 1)


if __name__ == "__main__":
    main()
