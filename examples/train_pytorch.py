"""PyTorch's own data parallelism under parorch: DDP for zero0, FSDP for zero2 and zero3.

parorch exec --ranks 2 --model tiny --strategy zero3 -- python examples/train_pytorch.py
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from benchmark import Benchmark
from hugging_face import build_model, initialize, loss_of
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


def replicated(bench: Benchmark) -> Any:
    with bench.device:
        model = build_model(bench).to(bench.device)
    return DistributedDataParallel(
        model, bucket_cap_mb=bench.config.bucket_mb, gradient_as_bucket_view=True
    )


def sharded(bench: Benchmark) -> Any:
    # Random weights are made shard by shard, so that no rank ever holds them all.
    has_weights = bool(bench.model.weight_files)
    with torch.device("cpu" if has_weights else "meta"):
        model = build_model(bench)
    body = model.base_model
    mesh = init_device_mesh(bench.device.type, (bench.config.ranks,))
    for module in [*(body.h if bench.model.family == "gpt2" else body.layers), model]:
        fully_shard(
            module,
            mesh=mesh,
            reshard_after_forward=bench.config.strategy == "zero3" and module is not model,
            mp_policy=MixedPrecisionPolicy(param_dtype=bench.dtype),
        )
    if not has_weights:
        model.to_empty(device=bench.device)
        torch.manual_seed(bench.config.seed + dist.get_rank())
        for name, parameter in model.named_parameters():
            initialize(name, parameter.to_local(), bench.model.init_std)
        if bench.model.family == "llama":
            body.rotary_emb = type(body.rotary_emb)(model.config).to(bench.device)
    return model


def main() -> None:
    bench = Benchmark("pytorch", torch.__version__)
    bench.require("strategy", ["zero0", "zero2", "zero3"])
    bench.require("tp", [1])
    bench.require("pp", [1])
    bench.connect()
    is_ddp = bench.config.strategy == "zero0"
    model = replicated(bench) if is_ddp else sharded(bench)
    parameters = list(model.parameters())
    bench.reporter.report(parameters=sum(p.numel() for p in parameters))
    optimizer = torch.optim.AdamW(
        **bench.adamw(
            (p for p in parameters if p.dim() > 1), (p for p in parameters if p.dim() < 2)
        )
    )

    def train_step(microbatches: list[torch.Tensor]) -> tuple[torch.Tensor, Any]:
        total = torch.zeros((), device=bench.device)
        for ids in microbatches:
            accumulate = is_ddp and ids is not microbatches[-1]
            with model.no_sync() if accumulate else contextlib.nullcontext():
                mixed = is_ddp and bench.dtype != torch.float32  # FSDP casts its own parameters.
                with torch.autocast(bench.device.type, torch.bfloat16, enabled=mixed):
                    loss = loss_of(model, ids) / len(microbatches)
                loss.backward()
            total += loss.detach()
        norm = None
        if bench.config.clip > 0:
            norm = torch.nn.utils.clip_grad_norm_(parameters, bench.config.clip)
        optimizer.step()
        optimizer.zero_grad()
        return total, norm.full_tensor() if isinstance(norm, DTensor) else norm

    bench.run(train_step, dist.get_rank())


if __name__ == "__main__":
    main()
