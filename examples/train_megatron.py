"""Megatron-core's tensor and pipeline parallelism under parorch, on GPUs, with random weights.

parorch exec --model tiny --tp 2 --pp 2 -- python examples/train_megatron.py
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import megatron.core
import torch
from benchmark import Benchmark
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig


def transformer_config(bench: Benchmark) -> Any:
    shape = bench.model
    fields: dict[str, Any] = {"activation_func": torch.nn.GELU(approximate="tanh")}
    if shape.family == "llama":
        fields = {
            "activation_func": torch.nn.functional.silu,
            "gated_linear_unit": True,
            "normalization": "RMSNorm",
            "add_bias_linear": False,
        }
    if bench.config.recompute == "full":
        fields |= {
            "recompute_granularity": "full",
            "recompute_method": "uniform",
            "recompute_num_layers": 1,
        }
    return TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.width,
        ffn_hidden_size=shape.mlp_width,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        kv_channels=shape.head_dim,
        layernorm_epsilon=shape.norm_eps,
        init_method_std=shape.init_std,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=bench.config.tp,
        pipeline_model_parallel_size=bench.config.pp,
        bf16=bench.dtype == torch.bfloat16,
        params_dtype=bench.dtype,
        pipeline_dtype=bench.dtype,
        finalize_model_grads_func=finalize_model_grads,
        **fields,
    )


def build(bench: Benchmark, config: Any) -> Any:
    shape = bench.model
    multiple = 128 * bench.config.tp
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization=config.normalization),
        vocab_size=math.ceil(shape.vocab / multiple) * multiple,
        max_sequence_length=shape.positions,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=shape.tied,
        position_embedding_type="rope" if shape.family == "llama" else "learned_absolute",
        rotary_base=int(shape.rope_theta),
    ).to(bench.device)
    for parameter in model.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    if config.bf16:
        model = Float16Module(config, model)
    buckets = DistributedDataParallelConfig(grad_reduce_in_fp32=bench.config.grad_dtype == "fp32")
    return DistributedDataParallel(config, buckets, model)


def forward(microbatches: Iterator[torch.Tensor], model: Any) -> tuple[Any, Callable[..., Any]]:
    """What Megatron's schedule calls for each microbatch on each stage."""
    ids = next(microbatches)
    inputs, targets = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
    positions = torch.arange(inputs.shape[1], device=ids.device).expand_as(inputs)

    def mean_loss(token_losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        loss = token_losses.float().mean()
        return loss, loss.detach().clone()  # The schedule scales the first in place.

    return model(inputs, positions, None, labels=targets), mean_loss


def main() -> None:
    bench = Benchmark("megatron-core", megatron.core.__version__)
    bench.require("backend", ["cuda"])
    bench.require("strategy", ["megatron", "zero0"])
    bench.require("sequence_parallel", [False])  # It needs Transformer Engine's or Apex's norms.
    if bench.model.layers % bench.config.pp:
        bench.reporter.refuse(f"{bench.model.layers} layers do not split evenly over the stages")
    # Megatron overlaps tensor-parallel communication only if kernels start in the order issued.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    bench.connect()
    parallel_state.initialize_model_parallel(bench.config.tp, bench.config.pp)
    tensor_parallel.model_parallel_cuda_manual_seed(bench.config.seed)
    config = transformer_config(bench)
    model = build(bench, config)
    settings = OptimizerConfig(
        lr=bench.config.lr,
        weight_decay=bench.config.weight_decay,
        clip_grad=bench.config.clip,
        bf16=config.bf16,
        params_dtype=bench.dtype,
    )
    optimizer = get_megatron_optimizer(settings, [model])
    bench.reporter.report(attention="unfused")
    bench.note("Megatron-core ran its own layers, not Transformer Engine's, on random weights")

    def train_step(microbatches: list[torch.Tensor]) -> tuple[torch.Tensor, Any]:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(microbatches),
            model=[model],
            num_microbatches=len(microbatches),
            seq_length=bench.config.seq,
            micro_batch_size=bench.config.micro_batch,
            forward_only=False,
        )
        _, grad_norm, _ = optimizer.step()
        loss = torch.stack(losses).mean() if losses else torch.zeros(())
        return loss, grad_norm if bench.config.clip > 0 else None

    has_loss = parallel_state.is_pipeline_last_stage()
    bench.run(train_step, parallel_state.get_data_parallel_rank(), has_loss)


if __name__ == "__main__":
    main()
