"""Holds fp8's loss against bf16's on real text.

A small Llama learns the text's bytes in bf16. From those weights it trains 200 steps more on other
text, once in each type. The text is Python's standard library, unless files are named. Exits with 1
if any step's losses differ by more than 1%. Needs torch and transformers.
"""

import argparse
import json
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import transformers
from gpu_step import HERE, output_of

BATCH, SEQ = 16, 1024
FIRST_STEPS, COMPARED_STEPS = 400, 200
SHAPE = {"vocab_size": 256, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 6}
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 4}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--parorch", default=str(HERE.parent / "build/bin/parorch"))
    args = parser.parse_args()
    library = Path(sysconfig.get_path("stdlib"))
    files = args.files or sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    samples = text[: len(text) // SEQ * SEQ].astype(np.uint16).reshape(-1, SEQ)
    first, second = np.array_split(
        np.random.default_rng(0).permutation(samples), [len(samples) * 2 // 3]
    )

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        transformers.set_seed(0)
        config = transformers.LlamaConfig(**SHAPE, **HEADS)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "random/model")
        np.save(folder / "first.npy", first.ravel())
        np.save(folder / "second.npy", second.ravel())

        def train(start: str, out: str, tokens: str, *flags: str) -> list[float]:
            command = [args.parorch, "finetune", "--model", str(folder / start / "model"), "--json"]
            command += ["--tokens", str(folder / tokens), "--out", str(folder / out), "--ranks=1"]
            command += [f"--batch={BATCH}", f"--seq={SEQ}", "--clip=1", "--held-out=0", *flags]
            return list(json.loads(output_of(command))["loss"])

        train("random", "trained", "first.npy", f"--steps={FIRST_STEPS}", "--lr=1e-3")
        more = [f"--steps={COMPARED_STEPS}", "--lr=2e-4"]
        bf16, fp8 = (
            np.array(train("trained", dtype, "second.npy", *more, f"--dtype={dtype}"))
            for dtype in ("bf16", "fp8")
        )
    gaps = np.abs(fp8 / bf16 - 1)
    print(
        f"bf16's loss goes from {bf16[:20].mean():.4f} to {bf16[-20:].mean():.4f} (20 steps' mean)"
    )
    print(f"fp8's differs by {gaps.mean():.2%} on average, and by at most {gaps.max():.2%}")
    sys.exit(0 if gaps.max() <= 0.01 else 1)


if __name__ == "__main__":
    main()
