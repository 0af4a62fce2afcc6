#!/usr/bin/env python3
"""Gives the exports to the stacks' own parsers, where those are installed.

Its argument is test-exporter. PARORCH_STACKS_PYTHON names a Python that has the stacks, and
MEGATRON_LM and NANOTRON name checkouts. parsers.py runs in that Python.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXPORTER = str(Path(sys.argv.pop(1)).resolve())
PYTHON = os.environ.get("PARORCH_STACKS_PYTHON") or str(HERE / "../../.deps/pytorch/bin/python3")
USUAL = {"model": "llama3-8b", "backend": "cuda", "ranks": 32, "nodes": 4, "seq": 2048}
USUAL |= {"micro_batch": 1, "global_batch": 128}
SP = {"tp": 2, "sequence_parallel": True}
ZERO1, ZERO2, ZERO3 = ({"strategy": f"zero{stage}"} for stage in (1, 2, 3))
MOE = {"model": "qwen3-30b-a3b", "ep": 4}

LAYOUTS = {
    "deepspeed": [
        {},
        ZERO1 | {"tp": 2},
        ZERO2 | MOE,
        ZERO2 | {"offload": "zenflow"},
        ZERO3 | {"offload": "optimizer", "recompute": "full", "model": "1.3B"},
        ZERO3 | {"cp": 4},
    ],
    "fsdp": [
        {},
        {"ranks": 1, "nodes": 1},
        ZERO2 | {"offload": "optimizer"},
        ZERO3 | {"shard_ranks": 8, "recompute": "full", "model": "mixtral-8x7b"},
        ZERO3 | {"tp": 2, "cp": 2, "shard_ranks": 8},
    ],
    "torchtitan": [
        {},
        ZERO2 | {"model": "llama3.2-1b", "offload": "optimizer"},
        ZERO3 | SP | {"cp": 2, "shard_ranks": 8, "recompute": "selective"},
        ZERO3 | {"model": "llama3-70b", "tp": 2, "pp": 4, "virtual_stages": 3, "recompute": "full"},
        ZERO3 | {"pp": 2, "virtual_stages": 2, "pipeline_schedule": "zero-bubble"},
        ZERO3 | MOE | SP | {"pp": 2},
        ZERO3 | {"model": "deepseek-v3", "ep": 8, "cp": 2, "pp": 4},
        ZERO3 | {"model": "gpt-oss-20b", "ep": 8, "cp": 2},
    ],
    "megatron": [
        {"model": "1.3B"},
        ZERO1 | SP | {"cp": 2, "pp": 2, "virtual_stages": 4, "recompute": "selective"},
        ZERO1 | {"shard_ranks": 8, "recompute": "full", "recompute_layers": 4, "dtype": "fp8"},
        ZERO1 | {"model": "llama3.2-1b", "offload": "optimizer", "grad_dtype": "bf16"},
        ZERO2 | {"model": "qwen2.5-0.5b"},
        ZERO3 | {"model": "smollm3-3b", "shard_ranks": 8, "recompute": "full"},
        ZERO1 | MOE | SP | {"pp": 2, "capacity_factor": 1.25, "router_loss": 0.01},
        ZERO1 | SP | {"model": "deepseek-v3", "ep": 8, "pp": 4, "virtual_stages": 2},
        ZERO1 | MOE | SP | {"ep": 32, "stack": "megatron"},
        {"model": "gpt-oss-20b", "ep": 8},
        {"model": "qwen1.5-moe-a2.7b", "ep": 4},
        {"model": "mistral-7b", "tp": 16},
    ],
    "megatron-unfused": [
        SP | {"model": "6.7B", "pp": 2, "virtual_stages": 2, "recompute": "full"},
        ZERO1 | {"tp": 4, "recompute": "selective"},
        {"model": "mixtral-8x7b", "ep": 8},
    ],
    "nanotron": [
        {"model": "llama3.2-1b"},
        ZERO1 | SP | {"pp": 4, "recompute": "full", "clip": 1},
        {"cp": 2, "model": "qwen2.5-0.5b", "lr": 1e-5},
        {"model": "smollm3-3b"},
        {"model": "qwen1.5-moe-a2.7b"},
    ],
}


def installed(module):
    code = f"import importlib.util as u; assert u.find_spec('{module}')"
    return bool(shutil.which(PYTHON)) and not subprocess.call(
        [PYTHON, "-c", code], stderr=subprocess.DEVNULL
    )


class Exports(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def run_ok(self, *words, **env):
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"} | env
        done = subprocess.run(words, cwd=self.folder, env=env, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout[-2000:] + done.stderr[-4000:])
        return done.stdout

    def export(self, stack, keys, name):
        self.run_ok(EXPORTER, stack, "H100", json.dumps(USUAL | keys), self.folder / name)
        return self.folder / name

    def parse(self, stack):
        """What the stack has understood must be the layout's keys."""
        layouts = LAYOUTS[stack]
        folders = [self.export(stack, keys, str(index)) for index, keys in enumerate(layouts)]
        ranks = [f"{(USUAL | keys)['ranks']}" for keys in layouts]
        pairs = [word for pair in zip(folders, ranks, strict=True) for word in pair]
        lines = self.run_ok(PYTHON, HERE / "parsers.py", stack, *pairs)
        for keys, line in zip(layouts, re.findall(r"(?m)^parsed (.*)", lines), strict=True):
            with self.subTest(keys):
                parsed = json.loads(line)
                wanted = dict.fromkeys(["tp", "pp", "cp", "ep", "virtual_stages"], 1)
                wanted |= {"strategy": "zero0", "recompute": "none", "shard_ranks": None}
                wanted |= {"sequence_parallel": False} | USUAL | keys
                self.assertEqual(parsed, {key: wanted[key] for key in parsed})

    def train(self, stack, keys, **env):
        tiny = {"model": str(HERE.parent / "data/reference/llama-tiny"), "seq": 16, "nodes": 1}
        tiny |= {"global_batch": 4, "warmup": 0, "steps": 3, "lr": 0.01}
        script = self.export(stack, tiny | keys, "a folder") / "job.sbatch"
        (self.folder / "ids.bin").write_bytes(b"\1\0\2\0\3\0\4\0")
        path = f"{Path(shutil.which(PYTHON)).parent}:{os.environ['PATH']}"
        printed = self.run_ok("bash", script, "--tokens", "ids.bin", PATH=path, **env)
        losses = [float(loss) for loss in re.findall(r"step \d: loss ([\d.]+)", printed)]
        self.assertEqual(len(losses), 3)
        self.assertLess(losses[-1], losses[0] - 0.5)

    @unittest.skipUnless(shutil.which("shellcheck"), "shellcheck is not installed")
    def test_shellcheck(self):
        odd = {"env": {"NOTE": "it's $HOME `a`\\"}}
        for stack, layouts in (LAYOUTS | {"parorch": [{}]}).items():
            for keys in (layouts[-1] | odd, {"ranks": 2, "nodes": 1}):
                self.run_ok("shellcheck", self.export(stack, keys, "$a b") / "job.sbatch")

    @unittest.skipUnless(installed("deepspeed"), "DeepSpeed is not installed")
    def test_deepspeed(self):
        self.parse("deepspeed")

    @unittest.skipUnless(installed("accelerate"), "Accelerate is not installed")
    def test_accelerate(self):
        self.parse("fsdp")

    @unittest.skipUnless(installed("accelerate"), "Accelerate is not installed")
    def test_train_script(self):
        self.train("fsdp", {"ranks": 1, "recompute": "full", "recompute_layers": 1, "clip": 1})

    @unittest.skipUnless(installed("torchtitan"), "torchtitan is not installed")
    def test_torchtitan(self):
        self.parse("torchtitan")

    @unittest.skipUnless(os.environ.get("MEGATRON_LM"), "MEGATRON_LM is not set")
    def test_megatron(self):
        self.parse("megatron")
        self.parse("megatron-unfused")

    @unittest.skipUnless(os.environ.get("NANOTRON"), "NANOTRON is not set")
    def test_nanotron(self):
        self.parse("nanotron")


if __name__ == "__main__":
    result = unittest.main(verbosity=2, exit=False).result
    sys.exit(77 if len(result.skipped) == result.testsRun else not result.wasSuccessful())
