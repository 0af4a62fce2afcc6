"""Answers each line of JSON with the loss that transformers, and PEFT, give on a token file.

One process serves all the cases, since importing transformers takes longer than any of them.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers


def load(folder):
    """As a user would: an adapter's base is the model that its config names."""
    settings = Path(folder) / "adapter_config.json"
    if settings.exists():
        base = load(json.loads(settings.read_text())["base_model_name_or_path"])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*missing adapter keys.*")
            return peft.PeftModel.from_pretrained(base, folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def loss(folder, tokens, seq):
    ids = torch.tensor(np.fromfile(tokens, "<u2").astype(np.int64)).unfold(0, seq + 1, seq)
    logits = load(folder).eval()(input_ids=ids[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).item()


for line in sys.stdin:
    try:
        answer = loss(**json.loads(line))
    except Exception as error:
        answer = repr(error)
    print(json.dumps(answer), flush=True)
