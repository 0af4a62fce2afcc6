"""Llama under Hugging Face's Trainer: with DDP, or with --fsdp sharded."""

from __future__ import annotations

import tempfile
from typing import Any

import torch
from llama import config_of, logged_steps, parser
from transformers import LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class StepLog(TrainerCallback):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self.steps = logged_steps(count)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        next(self.steps, None)

    on_train_begin = on_step_end


def main() -> None:
    options = parser()
    options.add_argument("--fsdp", action="store_true")
    args = options.parse_args()
    on_gpu = torch.cuda.is_available()
    settings = TrainingArguments(
        output_dir=tempfile.gettempdir(),
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.accumulate,
        gradient_checkpointing=args.recompute,
        max_steps=args.steps,
        save_strategy="no",
        bf16=on_gpu,
        use_cpu=not on_gpu,
        fsdp=args.fsdp or None,
    )
    config = config_of(args)
    rows = torch.randint(config.vocab_size, (4096, args.seq))
    Trainer(
        LlamaForCausalLM(config),
        settings,
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in rows],
        callbacks=[StepLog(args.steps)],
    ).train()


if __name__ == "__main__":
    main()
