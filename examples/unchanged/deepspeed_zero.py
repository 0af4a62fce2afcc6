"""Llama under DeepSpeed's ZeRO, in bf16."""

from __future__ import annotations

import deepspeed
import torch
from llama import config_of, logged_steps, parser, random_ids, take_device
from transformers import AutoModelForCausalLM


def main() -> None:
    options = parser()
    options.add_argument("--stage", type=int, default=3)
    args = options.parse_args()
    device = take_device()
    deepspeed.init_distributed("nccl")
    settings = {
        "train_micro_batch_size_per_gpu": args.micro_batch,
        "gradient_accumulation_steps": args.accumulate,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": args.stage},
    }
    with deepspeed.zero.Init(config_dict_or_path=settings) if args.stage == 3 else device:
        model = AutoModelForCausalLM.from_config(config_of(args), dtype=torch.float32)
    if args.recompute:
        model.gradient_checkpointing_enable()
    groups = [
        {"params": [p for name, p in model.named_parameters() if ("norm" in name) == is_norm]}
        for is_norm in (False, True)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-5, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)

    for _ in logged_steps(args.steps):
        for _ in range(args.accumulate):
            ids = random_ids(args, device)
            engine.backward(engine(ids, labels=ids).loss)
            engine.step()


if __name__ == "__main__":
    main()
