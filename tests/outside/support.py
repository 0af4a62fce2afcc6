"""Runs parorch on programs that know nothing of it. The tests' one argument is parorch's path."""

import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PARORCH = str(Path(sys.argv.pop(1)).resolve())
ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests/outside/programs"
EXAMPLES = ROOT / "examples/unchanged"
# scripts/test installs this one.
os.environ["PATH"] = f"{ROOT}/.deps/pytorch/bin:{os.environ['PATH']}"


@functools.cache
def python_can(code):
    return subprocess.run(["python3", "-c", code], capture_output=True).returncode == 0


def needs(*modules):
    code = "import importlib.util as u; assert " + " and ".join(
        f"u.find_spec('{name}')" for name in modules
    )
    return unittest.skipUnless(python_can(code), f"python3 lacks {' or '.join(modules)}")


class Case(unittest.TestCase):
    env = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def parorch(self, *words, **env):
        """No process of it may be left."""
        mark = f"PARORCH_TEST={self.folder}"
        done = subprocess.run(
            [PARORCH, *map(str, words)],
            cwd=self.folder,
            env=os.environ | self.env | env | {"PARORCH_TEST": str(self.folder)},
            capture_output=True,
            text=True,
            timeout=400,
        )
        for process in Path("/proc").glob("[0-9]*"):
            try:
                variables = (process / "environ").read_bytes().split(b"\0")
            except OSError:
                continue
            self.assertNotIn(mark.encode(), variables, f"{process} is left")
        return done

    def execute(self, keys, *command, status="ok", **env):
        """The record of `parorch exec`."""
        keys = keys.split() if isinstance(keys, str) else keys
        done = self.parorch(
            "exec", "--json", "--out", "out", "--timeout", 300, *keys, "--", *command, **env
        )
        self.assertTrue(done.stdout, done.stderr)
        record = json.loads(done.stdout)
        logs = sorted((self.folder / "out" / record["logs"]).rglob("*.log"))
        told = "\n".join([str(record["error"])] + [log.read_text()[-3000:] for log in logs])
        self.assertEqual(record["status"], status, told)
        self.assertEqual(done.returncode, status != "ok")
        return record

    def log(self, record, name="rank0.log"):
        return (self.folder / "out" / record["logs"] / name).read_text()

    def own_ms(self, record, name="rank0.log"):
        return [float(ms) for ms in re.findall(r"step \d+: ([\d.]+) ms", self.log(record, name))]

    def assert_timed(self, record, own_ms):
        """Against the program's own clock in the same run, so a busy machine slows both alike."""
        config = record["config"]
        self.assertEqual(len(record["step_ms"]["samples"]), config["steps"])
        own = statistics.median(own_ms[config["warmup"] :][: config["steps"]])
        self.assertAlmostEqual(record["step_ms"]["median"] / own, 1, delta=0.05)
        if os.environ.get("PARORCH_TEST_FIGURES"):
            print(f"{self.id()}: {record['step_ms']['median']:.2f} ms, its own {own:.2f}")


def main():
    result = unittest.main(exit=False).result
    for test, reason in result.skipped:
        print(f"SKIPPED {test.id().removeprefix('__main__.')}: {reason}")
    all_skipped = len(result.skipped) >= result.testsRun
    sys.exit(1 if not result.wasSuccessful() else 77 if all_skipped else 0)
