"""DeepSpeed's ZeRO stages 0 to 3 under parorch, and with --offload optimizer its ZeRO-Offload.

Only offload needs one of DeepSpeed's compiled operators, which it builds on first use.

parorch exec --ranks 2 --model tiny --strategy zero3 -- python examples/train_deepspeed.py
"""

from __future__ import annotations

import os
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from benchmark import Benchmark
from deepspeed.ops.adam import DeepSpeedCPUAdam
from hugging_face import build_model, initialize, loss_of


def settings(bench: Benchmark) -> dict[str, Any]:
    host = {"device": "cpu", "pin_memory": bench.config.pin_memory}
    return {
        "train_micro_batch_size_per_gpu": bench.config.micro_batch,
        "gradient_accumulation_steps": bench.microbatches,
        "gradient_clipping": bench.config.clip,
        "bf16": {"enabled": bench.dtype == torch.bfloat16},
        "zero_optimization": {
            "stage": int(bench.config.strategy.removeprefix("zero")),
            "overlap_comm": bench.config.overlap,
            **({"offload_optimizer": host} if bench.config.offload == "optimizer" else {}),
        },
    }


def build(bench: Benchmark) -> Any:
    if bench.config.strategy != "zero3" or bench.model.weight_files:
        with bench.device:
            return build_model(bench).to(bench.device)
    # Each module is sharded as soon as it is made, so that no rank ever holds them all.
    with deepspeed.zero.Init(config_dict_or_path=settings(bench)):
        model = build_model(bench)
    for name, parameter in model.named_parameters():
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
            initialize(name, parameter, bench.model.init_std)
    return model


def main() -> None:
    bench = Benchmark("deepspeed", deepspeed.__version__, offloads=("none", "optimizer"))
    offloads = bench.config.offload == "optimizer"
    bench.require("strategy", [f"zero{stage}" for stage in range(1 if offloads else 0, 4)])
    bench.require("tp", [1])
    bench.require("pp", [1])
    bench.connect()
    # DeepSpeed takes this for the device's number, which it is not where ranks share a GPU.
    os.environ["LOCAL_RANK"] = str(bench.device.index or 0)
    deepspeed.init_distributed(dist.get_backend())
    model = build(bench)
    shapes = {p: torch.Size(getattr(p, "ds_shape", p.shape)) for p in model.parameters()}
    bench.reporter.report(parameters=sum(shape.numel() for shape in shapes.values()))
    matrices = [p for p, shape in shapes.items() if len(shape) > 1]
    others = [p for p, shape in shapes.items() if len(shape) < 2]
    adamw = bench.adamw(matrices, others)
    optimizer = (
        DeepSpeedCPUAdam(adamw["params"], adamw["lr"]) if offloads else torch.optim.AdamW(**adamw)
    )
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings(bench))

    def train_step(microbatches: list[torch.Tensor]) -> tuple[torch.Tensor, Any]:
        total = torch.zeros((), device=bench.device)
        for ids in microbatches:
            loss = loss_of(engine, ids)
            engine.backward(loss)
            engine.step()  # It updates only after the last microbatch.
            total += loss.detach() / len(microbatches)
        return total, engine.get_global_grad_norm()

    bench.run(train_step, dist.get_rank())


if __name__ == "__main__":
    main()
