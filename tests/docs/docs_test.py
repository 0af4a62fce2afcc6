#!/usr/bin/env python3
"""Runs each parorch command of the README, the manual and the helps, with no GPU and no Slurm.

A command either succeeds, or is refused for lack of one of those. Where its output is the same on
every machine, the page must show what it prints. Links must lead somewhere.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The user's script of this guide and of the README is really run.
TUNE_GUIDE = ROOT / "docs/guides/tune-your-script.md"
PYTORCH = ROOT / ".deps/pytorch/bin/python3"
DATA = ROOT / "tests/data"
PARORCH = Path(sys.argv.pop(1)).resolve()

LACKS = re.compile("no GPU here|none is visible|not on PATH|Slurm allocation|only Slurm can")
SAME_EVERYWHERE = re.compile("parorch (plan|explain|diagnose) ")
# What would take two cores minutes is made smaller; its flags stay.
SMALLER = [
    (r"1KB:1GB", "1KB:4KB"),
    (r"^(parorch (?:accept )?comm .*)", r"\1 --iterations 2"),
    (r"tune --model 1\.3B --ranks 4", "tune --model tiny --ranks 2 --trials 2"),
    (r"--like 1\.3B", "--like tiny"),
    (r"verify --model 125M", "verify --model tiny"),
    (r"verify --ranks \d+$", "verify --ranks 2"),
    (r"^(parorch probe .*)", r"\1 --seconds 0"),
    (r"^(parorch finetune .*)", r"\1 --seq 16"),
    (r"^(parorch exec --(?:ranks|gpus) \d+)", r"\1 --timeout 60"),
]
# The files that the pages speak of.
FILES = {
    DATA / "results/schema1": "results/full results/full-pytorch results/nodes results/old"
    " results/new a b",
    DATA / "results/schema1/results.json": "baseline.json",
    DATA / "results/parallelism-benchmark.json": "old/h100.json",
    DATA / "reference/llama-tiny": "DIR smol SmolLM2-135M",
    DATA / "reference/gpt2-tiny": "gpt2",
    DATA / "profiles/base.txt": "server1.txt",
    DATA / "profiles/fp32.txt": "server2.txt",
    DATA / "profiles/base.json.gz": "fast.json.gz fast/traces/rank0.json.gz",
    DATA / "profiles/fp32.json.gz": "slow.json.gz slow/traces/rank0.json.gz",
    DATA / "failures/logs/torchrun-nccl-oom-summary-names-victim.log": "slurm-123.out logs/job.out",
    ROOT / "hardware/A40.json": "my-node.json",
    ROOT / "bench/clusters/selene-a100.json": "cluster.json",
    ROOT / "sweeps": "sweeps",
    ROOT / "examples": "examples",
}
HUB_IDS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-8B"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands_in(text):
    lines = (re.sub(r"\s+#.*", "", line).strip() for line in text.replace("\\\n", "").splitlines())
    return [line for line in lines if re.match(r"(\w+='[^']*' )?parorch ", line)]


def examples_in(page):
    """Each command, and the lines that the page shows as its output."""
    examples = []
    pattern = r"```(sh|console)\n(.*?)```\s*(?:```text\n(.*?)```)?"
    for language, text, output in re.findall(pattern, page.read_text(), re.DOTALL):
        if language == "console":
            text, output = text.replace("\\\n", "").removeprefix("$ ").split("\n", 1)
        commands = [" ".join(command.split()) for command in commands_in(text)]
        shown = [line for line in output.splitlines() if line.strip() != "..."]
        examples += [(command, shown if len(commands) == 1 else []) for command in commands]
    return examples


def furnish(folder, python):
    for source, names in FILES.items():
        for name in names.split():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, folder / name)
    for name in HUB_IDS:
        cached = folder / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(DATA / "reference/llama-tiny", cached / "snapshots/0")
        (cached / "snapshots/0/tokenizer.json").write_text("{}")
        config = cached / "snapshots/0/config.json"
        config.write_text(config.read_text().replace('embeddings": 64', 'embeddings": 8192'))
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("0")
    ids = (DATA / "reference/gpt2-tiny/tokens.bin").read_bytes()[:1600]
    ids = bytes(0 if i % 2 else byte % 64 for i, byte in enumerate(ids))
    header = f"{{'descr': '<u2', 'fortran_order': False, 'shape': ({len(ids) // 2},)}}".ljust(117)
    for name in ("train.npy", "text.npy", "manual.npy"):
        (folder / name).write_bytes(b"\x93NUMPY\1\0\x76\0" + header.encode() + b"\n" + ids)
    (folder / "config.yaml").write_text(blocks(ROOT / "docs/collectives.md", "yaml")[0])
    (folder / "mine.yaml").write_text(blocks(ROOT / "README.md", "yaml")[0])
    (folder / "train.py").write_text(blocks(TUNE_GUIDE, "python")[0])
    (folder / "bin").mkdir()
    (folder / "bin/true").symlink_to(shutil.which("true"))
    (folder / "bin/python").write_text(f'#!/bin/sh\nexec {python} "$@"\n')
    (folder / "bin/python").chmod(0o755)
    # make_tokens.py has a test of its own.
    (folder / "chats.jsonl").touch()
    (folder / "bin/python3").write_text(
        "#!/bin/sh\nfor word; do case $word in --output=*.npy)\n"
        f'{shutil.which("install")} -D train.npy "${{word#*=}}";; esac; done\n'
    )
    (folder / "bin/python3").chmod(0o755)
    (folder / "bin/parorch").symlink_to(PARORCH)


class DocsTest(unittest.TestCase):
    def run_in_order(self, examples, python="true"):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            furnish(folder, python)
            env = {k: v for k, v in os.environ.items() if not k.startswith("SLURM")}
            env |= {"PATH": str(folder / "bin"), "CUDA_VISIBLE_DEVICES": ""}
            env |= {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
            for command, shown in examples:
                for pattern, smaller in SMALLER:
                    command = re.sub(pattern, smaller, command)
                done = subprocess.run(
                    ["/bin/bash", "-c", command],
                    cwd=folder,
                    env=env,
                    capture_output=True,
                    text=True,
                    timeout=300,
                )
                refused = done.returncode == 2 and LACKS.search(done.stderr)
                print("needs more:" if refused else "ran:       ", command, flush=True)
                with self.subTest(command):
                    self.assertTrue(done.returncode == 0 or refused, done.stderr[-1000:])
                    # Rows of tables have columns apart; prose and commands may wrap by themselves.
                    rows = [line for line in done.stdout.splitlines() if line.count("  ") >= 4]
                    if not done.stdout.startswith(("{", "[")):
                        self.assertEqual([row for row in rows if len(row) > 100], [])
                    self.assertNotIn("\x1b", done.stdout + done.stderr)
                    if SAME_EVERYWHERE.match(command) and not any(n in command for n in HUB_IDS):
                        for line in shown:
                            self.assertIn(line, done.stdout.splitlines())

    def test_pages(self):
        seen = {command for command, _ in examples_in(TUNE_GUIDE)}
        for page in PAGES:
            examples = [example for example in examples_in(page) if example[0] not in seen]
            self.run_in_order(examples)
            seen.update(command for command, shown in examples if not shown)
        self.assertGreater(len(seen), 50)

    def test_tune_guide(self):
        if not PYTORCH.exists():
            print("SKIPPED the guide to tuning: there is no .deps/pytorch")
            self.skipTest("there is no .deps/pytorch")
        self.run_in_order(examples_in(TUNE_GUIDE), PYTORCH)

    def test_helps(self):
        def output(*words):
            return subprocess.check_output([PARORCH, *words], text=True)

        for name in output("--complete", "").split():
            if not name.startswith("-"):
                example = output(name, "--help").split("Examples:")[1].split("Options:")[0]
                self.assertTrue(commands_in(example), name)
                self.run_in_order([(command, []) for command in commands_in(example)])

    def test_links(self):
        for page in PAGES:
            for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
                target = page.parent / path if path else page
                with self.subTest(f"{page.name}: {path}#{anchor}"):
                    self.assertTrue(target.exists())
                    if anchor:
                        titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                        names = [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
                        self.assertIn(anchor, names)


if __name__ == "__main__":
    unittest.main()
