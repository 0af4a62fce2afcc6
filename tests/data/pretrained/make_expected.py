"""Write expected.json: what transformers gives in fp32 for the real GPT-2 on text.txt.

Usage: make_expected.py [MODEL_FOLDER]
"""

import json
import sys
from pathlib import Path

import torch
import transformers

MODEL = "openai-community/gpt2"
SEQ = 300


def main() -> None:
    here = Path(__file__).parent
    source = sys.argv[1] if len(sys.argv) > 1 else MODEL
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.eval()  # no dropout
    ids = tokenizer((here / "text.txt").read_text())["input_ids"][: SEQ + 1]
    sample = torch.tensor(ids)
    logits = model(input_ids=sample[None, :-1]).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, sample[1:])
    loss.backward()
    squares = sum(p.grad.double().square().sum().item() for p in model.parameters())
    expected = {
        "made_with": f"transformers {transformers.__version__}, torch {torch.__version__}, float32",
        "model": MODEL,
        "loss": loss.item(),
        "grad_norm": squares**0.5,
        "ids": ids,
    }
    (here / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
