"""What these scripts share. None of them knows of parorch, and each runs under torchrun."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoConfig, LlamaConfig

# Layers, width, MLP width, heads, key-value heads, vocabulary.
SHAPES = {
    "tiny": (2, 64, 128, 4, 2, 256),
    "small": (4, 1024, 2816, 16, 4, 16000),
    "8b": (32, 4096, 14336, 32, 8, 128256),
    "70b": (80, 8192, 28672, 64, 8, 128256),
}


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser()
    options.add_argument("--size", choices=SHAPES, default="small")
    options.add_argument("--config", help="a config.json of a model like Llama, in place of --size")
    options.add_argument("--seq", type=int, default=1024)
    options.add_argument("--micro-batch", type=int, default=1)
    options.add_argument("--accumulate", type=int, default=1, help="microbatches in a step")
    options.add_argument("--steps", type=int, default=100_000)
    options.add_argument("--recompute", action="store_true")
    options.add_argument("--local_rank", type=int, help="DeepSpeed's launcher passes it")
    return options


def config_of(args: argparse.Namespace) -> Any:
    if args.config:
        # A padding row cannot be zeroed in a table that ZeRO-3 has already split.
        return AutoConfig.from_pretrained(args.config, use_cache=False, pad_token_id=None)
    layers, width, mlp_width, heads, kv_heads, vocab = SHAPES[args.size]
    return LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocab,
        max_position_embeddings=args.seq,
        use_cache=False,
    )


def take_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def random_ids(args: argparse.Namespace, device: torch.device) -> torch.Tensor:
    return torch.randint(SHAPES[args.size][-1], (args.micro_batch, args.seq), device=device)


def logged_steps(count: int) -> Iterator[int]:
    """Counts the steps, and prints each one's time and the peak memory so far."""
    for step in range(count):
        start = time.perf_counter()
        yield step
        peak = 0
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        print(f"step {step}: {(time.perf_counter() - start) * 1e3:.3f} ms, peak {peak} bytes")
