"""What write_data.py asked of commit 1c44c11, and stored_test.py asks again of this build."""

import json
import os
import re
import subprocess
from pathlib import Path

DATA = Path(__file__).resolve().parents[1] / "data"
STORED = DATA / "stored-1c44c11"

RECIPE = (
    "--backend cpu --threads 1 --seq 16 --global-batch 4 --held-out 4 --steps 10 --warmup 2 "
    "--eval-every 4 --lr 0.003 --min-lr 0.0003 --weight-decay 0.1 --clip 1 --seed 3"
)
# In the middle of a ZenFlow window, so that the checkpoint holds summed gradients.
STOPPED_AT = 5
ZENFLOW = "--offload zenflow --topk-ratio 0.25 --update-interval 3"
# An id covers a model's absolute path. This one is the same in every checkout.
HERE = "/proc/self/cwd"
TOKENS = f"--tokens {HERE}/reference/llama3-odd/tokens.bin"
GPT2 = f"--model {HERE}/reference/gpt2-odd"
LLAMA = f"--model {HERE}/reference/llama-pad"
GROUPED_LLAMA = f"--model {HERE}/inputs/llama3-rope.json"
# What decides the weights, and the layout that wrote the checkpoint.
FINETUNES = {
    "gpt2": (GPT2, "--pp 2"),
    "llama": (GROUPED_LLAMA, "--tp 2"),
    "gpt2-zenflow": (f"{GPT2} {ZENFLOW}", "--ranks 2 --strategy zero2"),
    "llama-zenflow": (f"{LLAMA} {ZENFLOW} --overlap-step", "--ranks 2 --strategy zero1"),
}


def read_json(path):
    return json.loads(path.read_text())


class Workspace:
    """A folder in which parorch finds the stored inputs under the names that they had."""

    def __init__(self, parorch, folder):
        self.parorch = Path(parorch).resolve()
        self.folder = Path(folder)
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("SLURM_", "NCCL_"))
        } | {"CUDA_VISIBLE_DEVICES": ""}
        (self.folder / "reference").symlink_to(DATA / "reference")
        (self.folder / "inputs").symlink_to(STORED / "inputs")

    def run(self, words, exit_code=0):
        done = subprocess.run(
            [self.parorch, *words.split()],
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert done.returncode == exit_code, f"{words}: exit {done.returncode}\n{done.stderr}"
        return done

    def json(self, words):
        return json.loads(self.run(words + " --json").stdout)

    def ids(self):
        listing = self.run("sweep inputs/ids.json --list").stdout
        return re.findall(r"^ +([0-9a-f]{16}) ", listing, re.MULTILINE)

    def jobs(self):
        records = self.json("sweep inputs/jobs.json --out jobs --strict")
        return [read_json(self.folder / "jobs" / one["logs"] / "rank0.log") for one in records]

    def predicted_ms(self):
        """The fastest step of each strategy."""
        keys = "--model tiny --ranks 2 --seq 32 --threads 1"
        layouts = self.json(f"plan --hardware hardware.json {keys} --all")
        return {layout["strategy"]: layout["step_ms"] for layout in reversed(layouts)}

    def finetune(self, name, flags, exit_code=0):
        words = f"finetune {RECIPE} {TOKENS} {FINETUNES[name][0]} {flags} --json"
        return json.loads(self.run(words, exit_code).stdout)
