"""Time llama3-8b under ZeRO-3 as one rank of 8: parorch beside FSDP2 with compiled blocks.

Both run on this GPU over the stand-in for NCCL, so their times are projected. Both clip, and reduce
gradients in bf16. Exits with 1 if a goal of docs/performance.md is missed. Needs torch with Triton,
and transformers.
"""

import argparse
import json
import sys
import tempfile

from gpu_step import HERE, output_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parorch", default=str(HERE.parent / "build/bin/parorch"))
    parser.add_argument("--seq", default="8192")
    args = parser.parse_args()

    script = [sys.executable, str(HERE.parent / "examples/unchanged/fsdp2.py"), "--size", "8b"]
    script += ["--seq", args.seq, "--compile", "--reduce-dtype", "bfloat16"]
    with tempfile.TemporaryDirectory() as out:
        keys = ["--project", "--json", "--out", out, "--ranks=8", "--batch=1", "--seq", args.seq]
        keys += ["--model=llama3-8b", "--strategy=zero3", "--warmup=2", "--steps=4"]
        in_order, peer, ours = (
            json.loads(output_of([args.parorch, *command]))
            for command in (
                ["run", *keys, "--clip=1", "--overlap=false"],
                ["exec", *keys, "--", *script],
                ["run", *keys, "--clip=1"],
            )
        )
    (our_ms, our_gb), (peer_ms, peer_gb) = (
        (record["step_ms"]["median"], record["peak_gpu_mem_gb"]) for record in (ours, peer)
    )
    print(f"parorch {our_ms:7.1f} ms (projected) {our_gb:6.2f} GB")
    print(f"FSDP2   {peer_ms:7.1f} ms (projected) {peer_gb:6.2f} GB")
    print(f"{peer_ms / our_ms:.3f} times as fast")
    exposed_ms = [record["projection"]["exposed_communication_ms"] for record in (in_order, ours)]
    hidden_ms, saved_ms = exposed_ms[0] - exposed_ms[1], in_order["step_ms"]["median"] - our_ms
    print(f"hiding {hidden_ms:.1f} ms of communication saves {saved_ms:.1f} ms:", end=" ")
    print(f"a contention of {1 - saved_ms / hidden_ms:.2f}")
    sys.exit(0 if peer_ms >= 1.1 * our_ms and our_gb <= peer_gb else 1)


if __name__ == "__main__":
    main()
