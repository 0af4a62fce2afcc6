"""parorch's model as a transformers one, for the PyTorch and DeepSpeed examples."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from benchmark import Benchmark

NO_DROPOUT = {"gpt2": ["attn_pdrop", "embd_pdrop", "resid_pdrop"], "llama": ["attention_dropout"]}


def _describe(shape: SimpleNamespace) -> Any:
    if shape.family == "gpt2":
        fields = {"n_inner": shape.mlp_width, "layer_norm_epsilon": shape.norm_eps}
    else:
        fields = {
            "intermediate_size": shape.mlp_width,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_dim,
            "rms_norm_eps": shape.norm_eps,
            "rope_theta": shape.rope_theta,
        }
    return transformers.AutoConfig.for_model(
        shape.family,
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        max_position_embeddings=shape.positions,
        tie_word_embeddings=shape.tied,
        initializer_range=shape.init_std,
        bos_token_id=None,
        eos_token_id=None,
        **fields,
    )


def build_model(bench: Benchmark) -> Any:
    """In fp32, with the folder's weights if it has any."""
    shape = bench.model
    folder = Path(shape.weight_files[0]).parent if shape.weight_files else None
    config = transformers.AutoConfig.from_pretrained(folder) if folder else _describe(shape)
    config.update({"use_cache": False, **dict.fromkeys(NO_DROPOUT[shape.family], 0.0)})
    factory: Any = transformers.AutoModelForCausalLM
    model = (
        factory.from_pretrained(folder, config=config) if folder else factory.from_config(config)
    )
    if bench.config.recompute == "full":
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    bench.reporter.report(attention=model.config._attn_implementation)
    return model.float().train()


@torch.no_grad()
def initialize(name: str, parameter: torch.Tensor, std: float) -> None:
    """For a model that was sharded before it had values."""
    if parameter.dim() > 1:
        parameter.normal_(0, std)
    else:
        parameter.fill_(0 if name.endswith("bias") else 1)


def loss_of(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """The mean over a microbatch whose last id in each row is only a target."""
    logits = model(input_ids=ids[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())
