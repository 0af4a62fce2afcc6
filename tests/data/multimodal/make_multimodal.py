"""Writes gemma3/, a small Gemma 3 with a vision tower."""

from pathlib import Path

import torch
import transformers

sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
text = {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 8, "vocab_size": 131}
config = transformers.Gemma3Config(
    text_config=sizes | text | {"sliding_window": 7, "sliding_window_pattern": 2},
    vision_config=sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
    mm_tokens_per_image=4,
    boi_token_index=128,
    eoi_token_index=129,
    image_token_index=130,
)
torch.manual_seed(1)
model = transformers.Gemma3ForConditionalGeneration(config)
with torch.no_grad():
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) * 0.08)
folder = Path(__file__).parent / "gemma3"
model.to(torch.bfloat16).save_pretrained(folder)
(folder / "generation_config.json").unlink()
