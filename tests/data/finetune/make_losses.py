"""Writes expected.json: what transformers and torch.optim.AdamW give, in float64, for a fine-tune
of three reference models with a mask, a schedule, a short last batch and held-out samples."""

import json
import math
from pathlib import Path

import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
SEQ, BATCH, HELD_OUT, EPOCHS, WARMUP = 36, 6, 7, 2, 2
LR, MIN_LR, WEIGHT_DECAY = 3e-3, 3e-4, 0.1


def counts(index: int) -> bool:
    """The mask. It leaves nothing of the third sample."""
    return index % 11 >= 4 and not 2 * SEQ < index <= 3 * SEQ


def samples_of(ids: list[int]) -> list[tuple[list[int], list[int]]]:
    labels = [token if counts(index) else -100 for index, token in enumerate(ids)]
    ids, labels = ids + [0] * SEQ, labels + [-100] * SEQ
    starts = range(0, len(ids) - SEQ - 1, SEQ)
    windows = [(ids[k : k + SEQ], labels[k + 1 : k + SEQ + 1]) for k in starts]
    return [window for window in windows if max(window[1]) >= 0]


def finetune(folder: Path) -> dict:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).eval()
    samples = samples_of(np.fromfile(folder / "tokens.bin", "<u2").tolist())
    training, held_out = samples[:-HELD_OUT], samples[-HELD_OUT:]

    def loss_of(batch: list[tuple[list[int], list[int]]]) -> torch.Tensor:
        inputs, labels = torch.tensor(batch).unbind(1)
        logits = model(input_ids=inputs).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    groups = [
        {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": decay}
        for n, decay in ((2, WEIGHT_DECAY), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups)
    batches = [training[k : k + BATCH] for k in range(0, len(training), BATCH)]
    steps = EPOCHS * len(batches)
    result: dict = {"loss": [], "grad_norm": [], "held_out": [loss_of(held_out).item()]}
    for step in range(steps):
        cosine = (1 + math.cos(math.pi * (step - WARMUP) / (steps - WARMUP))) / 2
        lr = LR * (step + 1) / WARMUP if step < WARMUP else MIN_LR + (LR - MIN_LR) * cosine
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.zero_grad()
        loss = loss_of(batches[step % len(batches)])
        loss.backward()
        result["loss"].append(loss.item())
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf)
        result["grad_norm"].append(norm.item())
        optimizer.step()
        if (step + 1) % len(batches) == 0:
            result["held_out"].append(loss_of(held_out).item())
    return result


expected = {
    "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}, float64",
    "flags": f"--seq {SEQ} --global-batch {BATCH} --held-out {HELD_OUT} --epochs {EPOCHS} "
    f"--warmup {WARMUP} --lr {LR} --min-lr {MIN_LR} --weight-decay {WEIGHT_DECAY}",
    "models": {
        name: finetune(HERE.parent / "reference" / name)
        for name in ("gpt2-odd", "llama3-odd", "llama-pad")
    },
}
(HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
