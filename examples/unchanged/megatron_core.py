"""Llama under Megatron-core's tensor and pipeline parallelism, with its own unfused layers."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
from llama import SHAPES, logged_steps, parser, random_ids, take_device
from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig


def build(args: argparse.Namespace) -> Any:
    layers, width, mlp_width, heads, kv_heads, vocab = SHAPES[args.size]
    config = TransformerConfig(
        num_layers=layers,
        hidden_size=width,
        ffn_hidden_size=mlp_width,
        num_attention_heads=heads,
        num_query_groups=kv_heads,
        activation_func=torch.nn.functional.silu,
        gated_linear_unit=True,
        normalization="RMSNorm",
        add_bias_linear=False,
        tensor_model_parallel_size=args.tp,
        pipeline_model_parallel_size=args.pp,
        variable_seq_lengths=args.variable_seq_lengths,
        moe_token_dispatcher_type="alltoall",  # The default refuses variable lengths.
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        finalize_model_grads_func=distributed.finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=vocab,
        max_sequence_length=args.seq,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        position_embedding_type="rope",
    ).cuda()
    for parameter in model.parameters():
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    buckets = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    return distributed.DistributedDataParallel(config, buckets, Float16Module(config, model))


def forward(microbatches: Iterator[torch.Tensor], model: Any) -> tuple[Any, Callable[..., Any]]:
    ids = next(microbatches)
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    return model(ids, positions, None, labels=ids.roll(-1)), lambda losses: (losses.mean(), {})


def main() -> None:
    options = parser()
    options.add_argument("--tp", type=int, default=1)
    options.add_argument("--pp", type=int, default=1)
    options.add_argument("--variable-seq-lengths", action="store_true")
    args = options.parse_args()
    device = take_device()
    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(args.tp, args.pp)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    model = build(args)
    settings = OptimizerConfig(lr=1e-5, bf16=True, params_dtype=torch.bfloat16)
    optimizer = get_megatron_optimizer(settings, [model])

    for _ in logged_steps(args.steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=(random_ids(args, device) for _ in range(args.accumulate)),
            model=[model],
            num_microbatches=args.accumulate,
            seq_length=args.seq,
            micro_batch_size=args.micro_batch,
            forward_only=False,
        )
        optimizer.step()


if __name__ == "__main__":
    main()
