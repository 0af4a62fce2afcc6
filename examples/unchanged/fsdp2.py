"""Llama under FSDP2, in bf16 with fp32 master weights."""

from __future__ import annotations

import torch
import torch.distributed as dist
from llama import config_of, logged_steps, parser, random_ids, take_device
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM


def main() -> None:
    options = parser()
    options.add_argument("--stage", type=int, choices=(2, 3), default=3, help="ZeRO's")
    options.add_argument("--compile", action="store_true", help="the blocks and the loss")
    options.add_argument("--reduce-dtype", choices=("float32", "bfloat16"), default="float32")
    args = options.parse_args()
    device = take_device()
    dist.init_process_group("nccl", device_id=device)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config_of(args), dtype=torch.float32)
    if args.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=getattr(torch, args.reduce_dtype))
    if args.compile:
        model.loss_function = torch.compile(model.loss_function)
    for layer in model.model.layers:
        if args.compile:
            layer.compile()
        fully_shard(layer, mp_policy=policy, reshard_after_forward=args.stage == 3)
    fully_shard(model, mp_policy=policy)
    model.to_empty(device=device)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    for parameter in model.parameters():
        shard = parameter.detach().to_local()
        shard.normal_(std=0.02) if parameter.dim() > 1 else shard.fill_(1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    for _ in logged_steps(args.steps):
        for _ in range(args.accumulate):
            ids = random_ids(args, device)
            (model(ids, labels=ids).loss / args.accumulate).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
