"""Trains a transformers model with DeepSpeed's JSON, or else as `accelerate launch` was told.

Written by `parorch plan --export`, as a start for your own script. It saves no checkpoint.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.checkpoint import create_selective_checkpoint_contexts

# Trains on one microbatch, is told whether that ends the step, and returns the loss.
Train = Callable[[torch.Tensor, bool], torch.Tensor]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a config's file, a folder or a Hub id")
    parser.add_argument("--pretrained", action="store_true", help="start from its weights")
    parser.add_argument("--tokens", help="a .npy file or raw ids; else random ones")
    parser.add_argument("--token-type", default="uint16", help="NumPy's type for raw ids")
    parser.add_argument("--token-offset", type=int, default=0, help="bytes of header before them")
    parser.add_argument("--deepspeed", type=Path, help="it also sets the optimizer and the types")
    for name in ("--seq", "--micro-batch", "--accumulate", "--steps", "--seed"):
        parser.add_argument(name, type=int, required=True)
    for name in ("--lr", "--weight-decay", "--clip"):
        parser.add_argument(name, type=float, required=True)
    parser.add_argument("--grad-dtype", choices=["bf16", "fp32"], default="fp32")
    parser.add_argument("--recompute", choices=["full", "selective"])
    parser.add_argument("--recompute-layers", type=int)
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--lora-alpha", type=float)
    parser.add_argument("--lora-targets", type=lambda names: names.split(","))
    parser.add_argument("--adapter")
    return parser.parse_args()


def model_config(args: argparse.Namespace) -> Any:
    config = transformers.AutoConfig.from_pretrained(args.model).get_text_config()
    dropouts = [name for name in config.to_dict() if name.endswith(("dropout", "pdrop"))]
    config.update({"use_cache": False, **dict.fromkeys(dropouts, 0.0)})
    return config


def enable_recompute(model: Any, args: argparse.Namespace) -> None:
    options: dict[str, Any] = {"use_reentrant": False}
    if args.recompute == "selective":
        aten = torch.ops.aten
        kept = [aten.mm.default, aten.addmm.default]
        for kernel in ("flash", "efficient", "cudnn"):
            kept.append(getattr(aten, f"_scaled_dot_product_{kernel}_attention").default)
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, kept)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
    if args.recompute_layers is not None:
        block = transformers.modeling_layers.GradientCheckpointingLayer
        layers = [module for module in model.modules() if isinstance(module, block)]
        for layer in layers[args.recompute_layers :]:
            layer.gradient_checkpointing = False


def build_model(args: argparse.Namespace, config: Any, dtype: torch.dtype) -> Any:
    torch.manual_seed(args.seed)
    factory: Any = transformers.AutoModelForCausalLM
    if args.pretrained:
        model = factory.from_pretrained(args.model, config=config, dtype=dtype)
    else:
        model = factory.from_config(config, dtype=dtype)
        model.tie_weights()
    if args.recompute:
        enable_recompute(model, args)
    if args.adapter or args.lora_rank:
        import peft

        if args.adapter:
            return peft.PeftModel.from_pretrained(model, args.adapter, is_trainable=True).train()
        targets = args.lora_targets or "all-linear"
        lora = peft.LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, target_modules=targets)
        model = peft.get_peft_model(model, lora)
    return model.train()


def under_deepspeed(args: argparse.Namespace, config: Any) -> tuple[Train, int]:
    """Also returns how many neighbouring ranks train on the same samples."""
    import deepspeed
    from transformers.integrations import HfDeepSpeedConfig

    settings = json.loads(args.deepspeed.read_text())
    deepspeed.init_distributed()
    tp = settings.get("tensor_parallel", {}).get("autotp_size", 1)
    # While this lives, transformers shards a ZeRO-3 model as it builds it.
    sharded_init = HfDeepSpeedConfig(settings) if tp == 1 else None
    dtype = torch.bfloat16 if settings["bf16"]["enabled"] else torch.float32
    model = build_model(args, config, dtype)
    del sharded_init
    engine, *_ = deepspeed.initialize(model=model, config=settings)

    def train(ids: torch.Tensor, _last: bool) -> torch.Tensor:
        ids = ids.to(engine.device)
        loss = engine(input_ids=ids, labels=ids).loss
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return train, tp


def under_accelerate(args: argparse.Namespace, config: Any) -> tuple[Train, int]:
    from accelerate import Accelerator
    from torch.distributed.fsdp import MixedPrecisionPolicy
    from transformers.initialization import no_init_weights

    accelerator = Accelerator()
    fsdp = getattr(accelerator.state, "fsdp_plugin", None)
    if fsdp:
        fsdp.activation_checkpointing = False  # build_model checkpoints whole layers.
        if accelerator.mixed_precision == "bf16" and args.grad_dtype == "fp32":
            fsdp.mixed_precision_policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    # FSDP takes the first rank's values, so the others leave their memory untouched. The meta
    # device would not do: Accelerate tells the optimizer's parameters apart by their addresses.
    needs_values = not fsdp or not fsdp.cpu_ram_efficient_loading or accelerator.is_main_process
    with contextlib.nullcontext() if needs_values else no_init_weights():
        model = build_model(args, config, torch.float32)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, args.lr, weight_decay=args.weight_decay, fused=True)
    model, optimizer = accelerator.prepare(model, optimizer)

    def train(ids: torch.Tensor, last: bool) -> torch.Tensor:
        ids = ids.to(accelerator.device)
        # FSDP reduces every microbatch, since it would otherwise keep whole gradients.
        with contextlib.nullcontext() if fsdp or last else accelerator.no_sync(model):
            loss = model(input_ids=ids, labels=ids).loss
            accelerator.backward(loss / args.accumulate)
        if last:
            if args.clip > 0:
                accelerator.clip_grad_norm_(model.parameters(), args.clip)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return train, 1


def microbatches(
    args: argparse.Namespace, vocab: int, replica: int, replicas: int
) -> Iterator[torch.Tensor]:
    size = args.micro_batch * args.seq
    if args.tokens is None:
        ids = np.random.default_rng(args.seed).integers(vocab, size=1 << 24)
    elif args.tokens.endswith(".npy"):
        ids = np.load(args.tokens, mmap_mode="r").reshape(-1)
    else:
        ids = np.memmap(args.tokens, args.token_type, "r", args.token_offset)
    for index in range(args.steps * args.accumulate):
        places = ((index * replicas + replica) * size + np.arange(size)) % len(ids)
        yield torch.from_numpy(ids[places].astype(np.int64)).view(-1, args.seq)


def main() -> None:
    args = arguments()
    config = model_config(args)
    train, tp = (under_deepspeed if args.deepspeed else under_accelerate)(args, config)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    batches = microbatches(args, config.vocab_size, rank // tp, ranks // tp)
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        losses = [train(next(batches), i + 1 == args.accumulate) for i in range(args.accumulate)]
        loss = torch.stack(losses).mean().item()
        ms = (time.perf_counter() - start) * 1e3
        peak_gb = torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_available() else 0
        if rank == 0:
            print(f"step {step}: loss {loss:.4f}, {ms:.1f} ms, peak {peak_gb:.2f} GB", flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
