"""Time LoRA of llama3-8b on one GPU: parorch beside transformers with PEFT.

Both train adapters of rank 16 on every linear layer of the blocks, in bf16 with fp32 master
adapters, with clipping and without recompute. Exits with 1 if a goal of docs/performance.md is
missed. Needs torch, transformers and peft.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import peft
import torch
import transformers
from gpu_step import run

RANK = 16
LLAMA3_8B = {
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 5e5,
}


def peft_step(batch: int, seq: int, steps: int) -> tuple[float, float]:
    """The median step in milliseconds, and the peak of allocated memory in GB."""
    config = transformers.LlamaConfig(**LLAMA3_8B, use_cache=False)
    with torch.device("cuda"):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    adapters = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, adapters).train()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    times_ms = []
    for _ in range(5 + steps):
        ids = torch.randint(config.vocab_size, (batch, seq), device="cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times_ms.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times_ms[5:]), torch.cuda.max_memory_allocated() / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parorch", default=str(Path(__file__).parents[1] / "build/bin/parorch"))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seq", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()

    flags = [f"--lora-rank={RANK}", "--clip=1", f"--steps={args.steps}"]
    ours = run(args.parorch, f"llama3-8b:{args.batch}:{args.seq}", *flags)
    step_ms, peak_gb = ours["step_ms"]["median"], ours["peak_gpu_mem_gb"]
    times = ours["breakdown"][0]["categories_ms"]
    print(f"parorch {step_ms:7.1f} ms {peak_gb:6.2f} GB on an {ours['gpu']}")
    print(" " * 8 + ", ".join(f"{name} {ms:.1f}" for name, ms in times.items() if ms), flush=True)
    peer_ms, peer_gb = peft_step(args.batch, args.seq, args.steps)
    print(f"PEFT    {peer_ms:7.1f} ms {peer_gb:6.2f} GB")
    print(f"{peer_ms / step_ms:.2f} times as fast")
    sys.exit(0 if peer_ms >= 1.3 * step_ms and peak_gb < peer_gb else 1)


if __name__ == "__main__":
    main()
