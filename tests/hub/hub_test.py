#!/usr/bin/env python3
"""Models by id, against a mock hub on loopback. The one argument is parorch's path."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

from mock_hub import MockHub, etag_of

PARORCH = Path(sys.argv.pop(1)).resolve()
ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "tests/data/reference"
SINGLE, SHARDED = "acme/single", "acme/sharded"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKEN = "hf_madeUpForThisTest"
TOKENIZER = {"model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}}


def files_of(reference):
    folder = REFERENCE / reference
    files = {path.name: path.read_bytes() for path in folder.glob("model*")}
    files["config.json"] = (folder / "config.json").read_bytes()
    files["preprocessor_config.json"] = b"{}"
    return files | {"tokenizer.json": json.dumps(TOKENIZER).encode()}


def python_with(module):
    for python in (ROOT / ".deps/pytorch/bin/python3", Path(sys.executable)):
        check = [python, "-c", f"import importlib.util as u; assert u.find_spec('{module}')"]
        if python.exists() and subprocess.run(check, capture_output=True).returncode == 0:
            return python
    raise unittest.SkipTest(f"python3 lacks {module}")


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.cache = self.folder / "home/hub"
        self.hub = MockHub()
        self.addCleanup(self.hub.close)
        self.files = files_of("llama-pad")
        self.commit = self.hub.publish(SINGLE, self.files)
        self.hub.publish(SHARDED, files_of("llama3-odd"))
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "SLURM_", "XDG_"))
            and not name.lower().endswith("_proxy")
        }
        self.env |= {"HF_HOME": str(self.folder / "home"), "HF_ENDPOINT": self.hub.url}
        self.env |= {"HOME": str(self.folder), "CUDA_VISIBLE_DEVICES": ""}

    def start(self, *command, **env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=self.env | env, **pipes)

    def finish(self, process, code=0):
        out, err = process.communicate(timeout=120)
        self.assertEqual(process.returncode, code, err)
        self.assertNotIn(TOKEN, out + err)
        return subprocess.CompletedProcess(process.args, code, out, err)

    def parorch(self, words, code=0, **env):
        return self.finish(self.start(PARORCH, *words.split(), **env), code)

    def refused(self, words, *phrases, **env):
        done = self.parorch(words, 2, **env)
        for phrase in phrases:
            self.assertIn(phrase, done.stderr)

    def fetch(self, model=SINGLE, **env):
        return Path(self.parorch(f"fetch {model}", **env).stdout.strip())

    def assert_whole(self, snapshot):
        self.assertEqual({path.name: path.read_bytes() for path in snapshot.iterdir()}, self.files)
        self.assertEqual(list(self.cache.rglob("*.incomplete")), [])

    def silent_address(self, listens=False):
        """Of a socket of our own that refuses connections, or takes them and never answers."""
        held = socket.socket()
        self.addCleanup(held.close)
        held.bind(("127.0.0.1", 0))
        if listens:
            held.listen()
        return f"http://127.0.0.1:{held.getsockname()[1]}"


def plan(model):
    return f"plan --model {model} --hardware A40 --ranks 1 --seq 16 --json"


def run(model):
    return f"run --model {model} --ranks 1 --seq 8 --warmup 0 --steps 2 --json"


def finetune(model, out="out"):
    tokens = REFERENCE / "llama3-odd/tokens.bin"
    return f"finetune --model {model} --tokens {tokens} --seq 8 --steps 2 --json --out {out}"


class DownloadTest(Case):
    def test_the_layout_is_huggingface_hubs(self):
        snapshot, repo = self.fetch(), self.cache / "models--acme--single"
        self.assertEqual(snapshot, repo / "snapshots" / self.commit)
        self.assertEqual((repo / "refs/main").read_text(), self.commit)
        self.assert_whole(snapshot)
        for name, data in self.files.items():
            self.assertEqual(os.readlink(snapshot / name), f"../../blobs/{etag_of(name, data)}")
        self.assertTrue((repo / ".no_exist" / self.commit / "vocab.json").exists())

    def test_huggingface_hub_and_parorch_read_each_others_downloads(self):
        python = python_with("huggingface_hub")
        code = "import sys, huggingface_hub as h\nfor name in sys.argv[2:]:\n"
        code += "  print(h.hf_hub_download(sys.argv[1], name))\n"
        code += "assert not h.scan_cache_dir().warnings"
        snapshot = self.fetch()
        found = self.finish(self.start(python, "-c", code, SINGLE, WEIGHTS, HF_HUB_OFFLINE="1"))
        self.assertEqual(found.stdout.strip(), str(snapshot / WEIGHTS))

        self.finish(self.start(python, "-c", code, SHARDED, *files_of("llama3-odd")))
        self.hub.requests.clear()
        self.parorch(finetune(SHARDED))
        self.assertEqual(self.hub.requests, [])

    def test_the_variables_choose_the_cache(self):
        del self.env["HF_HOME"]
        for env, cache in [
            ({}, ".cache/huggingface/hub"),
            ({"XDG_CACHE_HOME": str(self.folder / "xdg")}, "xdg/huggingface/hub"),
            ({"HF_HOME": "~/${PART}/$PART", "PART": "x"}, "x/x/hub"),
            ({"HF_HOME": "unused", "HF_HUB_CACHE": "relative"}, "relative"),
        ]:
            self.assertEqual(self.fetch(**env).parents[2], self.folder / cache)

    def test_the_token_stays_with_the_hub(self):
        self.hub.gate = TOKEN
        self.parorch(finetune(SINGLE), HF_TOKEN=TOKEN)
        sent = {(request.server, request.authorization) for request in self.hub.requests}
        self.assertEqual(sent, {("hub", f"Bearer {TOKEN}"), ("storage", None)})
        for path in self.folder.rglob("*"):
            self.assertFalse(path.is_file() and TOKEN.encode() in path.read_bytes(), path)

    def test_another_port_is_another_host(self):
        self.hub.storage_url = self.hub.storage_url.replace("localhost", "127.0.0.1")
        self.fetch(HF_TOKEN=TOKEN)
        self.assertEqual([request.authorization for request in self.hub.downloads()], [None])

    def test_the_token_file(self):
        self.hub.gate = TOKEN
        (self.folder / "home").mkdir()
        (self.folder / "home/token").write_text(TOKEN + "\n")
        self.refused(plan(SINGLE), "gated", HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
        self.parorch(plan(SINGLE))

    def test_a_proxy(self):
        for name in ("http_proxy", "HTTP_PROXY"):
            env = {name: self.hub.url, "HF_ENDPOINT": self.silent_address(), "HF_HOME": name}
            self.parorch(plan(SINGLE), **env)

    def test_a_cut_connection_resumes(self):
        self.hub.cuts = [1000, 500]
        self.assert_whole(self.fetch())
        ranges = [request.range for request in self.hub.downloads()]
        self.assertEqual(ranges, [None, "bytes=1000-", "bytes=1500-"])

    def test_the_next_command_resumes(self):
        self.hub.cuts = [1000, 0, 0, 0]
        self.refused(f"fetch {SINGLE}", "keeps breaking", "resumes")
        self.hub.requests.clear()
        self.assert_whole(self.fetch())
        self.assertEqual([request.range for request in self.hub.downloads()], ["bytes=1000-"])

    def test_a_server_without_ranges(self):
        self.hub.cuts, self.hub.takes_ranges = [1000], False
        self.assert_whole(self.fetch())

    def test_a_damaged_part_is_fetched_again(self):
        blobs = self.cache / "models--acme--single/blobs"
        blobs.mkdir(parents=True)
        (blobs / f"{etag_of(WEIGHTS, self.files[WEIGHTS])}.incomplete").write_text("rubbish")
        self.assert_whole(self.fetch())

    def test_a_wrong_checksum(self):
        for name in ("config.json", WEIGHTS):
            self.hub.damage = {name}
            self.refused(f"fetch {SINGLE}", f"{name} does not have the Hub's checksum")
            self.assertEqual(list(self.cache.rglob(name)), [])
            self.assertEqual(list(self.cache.rglob("*.incomplete")), [])
        self.hub.damage = set()
        self.assert_whole(self.fetch())

    def test_processes_share_one_download(self):
        self.hub.delay_s = 0.5
        processes = [self.start(PARORCH, "fetch", SINGLE) for _ in range(4)]
        for process in processes:
            self.assert_whole(Path(self.finish(process).stdout.strip()))
        self.assertEqual(len(self.hub.downloads()), 1)

    def test_the_weights_are_of_the_cached_configs_commit(self):
        self.parorch(plan(SINGLE))
        self.hub.publish(SINGLE, files_of("llama3-odd"))
        self.assert_whole(self.fetch())


class RefusalTest(Case):
    def test_a_gated_model(self):
        self.hub.gate = "another"
        self.refused(plan(SINGLE), "is gated", f"{self.hub.url}/{SINGLE}", "HF_TOKEN")
        self.refused(plan(SINGLE), "the token in HF_TOKEN has no access", HF_TOKEN=TOKEN)

    def test_a_bad_token(self):
        self.hub.refusals = [(401, {"X-Error-Message": f"{TOKEN} has expired"})]
        self.refused(plan(SINGLE), "did not accept the token", "has expired", HF_TOKEN=TOKEN)

    def test_a_missing_model(self):
        self.refused(plan("acme/none"), "acme/none was not found", "spelling", "private")
        for status, phrase in ((404, "was not found (404)"), (403, "is refused (403)")):
            self.hub.refusals = [(status, {})]
            self.refused(plan(SINGLE), phrase)
        self.assertFalse(self.cache.exists())

    def test_a_mistyped_path(self):
        (self.folder / "models/llama").mkdir(parents=True)
        for env in ({}, {"HF_HUB_OFFLINE": "1"}):
            self.refused(plan("models/lama"), "nor an existing path", "is models/llama", **env)
        self.hub.requests.clear()
        for name in ("./models/lama", "models/a/b", "models/lama.json"):
            self.refused(plan(name), "nor an existing path")
        self.assertEqual(self.hub.requests, [])

    def test_missing_files(self):
        self.hub.publish("acme/adapter", {"adapter_config.json": b"{}"})
        self.refused(plan("acme/adapter"), "no config.json")
        self.hub.publish("acme/pickled", {"config.json": self.files["config.json"]})
        self.refused(finetune("acme/pickled"), "no model.safetensors", "save_pretrained")

    def test_rate_limits(self):
        for headers in ({"Retry-After": 300}, {"RateLimit": '"resolvers";r=0;t=300'}):
            self.hub.refusals = [(429, headers)]
            self.refused(plan(SINGLE), "(429)", "in 300 s", "HF_TOKEN")
        self.hub.refusals = [(429, {"Retry-After": 0})] * 4
        self.refused(plan(SINGLE), "(429)")
        self.hub.refusals = [(429, {"Retry-After": 1}), (503, {"Retry-After": 0})]
        start = time.monotonic()
        self.assertIn("trying again in 1 s", self.parorch(plan(SINGLE)).stderr)
        self.assertGreater(time.monotonic() - start, 1)

    def test_no_internet(self):
        for listens in (False, True):
            env = {"HF_ENDPOINT": self.silent_address(listens), "HF_HUB_ETAG_TIMEOUT": "1"}
            self.refused(plan(SINGLE), "cannot reach", f"parorch fetch {SINGLE}", **env)

    def test_offline(self):
        self.refused(plan(SINGLE), "HF_HUB_OFFLINE", f"parorch fetch {SINGLE}", HF_HUB_OFFLINE="1")
        self.assertEqual(self.hub.requests, [])
        self.parorch(plan(SINGLE))
        self.parorch(plan(SINGLE), HF_HUB_OFFLINE="yes")
        self.refused(finetune(SINGLE), "lacks its weights", HF_HUB_OFFLINE="1")
        (self.fetch() / "tokenizer.json").unlink()
        done = self.parorch(finetune(SINGLE), HF_HUB_OFFLINE="1")
        self.assertIn("cannot fetch the tokenizer", done.stderr)

    def test_names_that_leave_their_folder(self):
        escaped = self.folder / "escaped.safetensors"
        for name in ("../" * 5 + escaped.name, str(escaped)):
            index = json.dumps({"weight_map": {"w": name}}).encode()
            files = {"config.json": self.files["config.json"], INDEX: index, name: b"x"}
            self.hub.publish("acme/odd", files)
            self.refused("fetch acme/odd", "outside its folder")
            shutil.rmtree(self.cache)
        for header in ("ETag", "X-Repo-Commit"):
            self.hub.overrides = {header: "../../../../escaped"}
            self.refused(plan(SINGLE), "outside its folder")
        self.assertEqual(list(self.folder.rglob("escaped*")), [])

    def test_a_redirect_to_a_file(self):
        self.hub.refusals = [(302, {"Location": (REFERENCE / "llama-pad/config.json").as_uri()})]
        self.refused(plan(SINGLE), "not an HTTP address")

    def test_a_cache_that_cannot_be_written(self):
        (self.folder / "home").write_text("")
        self.refused(plan(SINGLE), "cannot write the cache", "HF_HOME")


class CommandTest(Case):
    def setUp(self):
        super().setUp()
        slurm = {"sbatch": "ls home/hub/*/snapshots/*/ >> queued; echo 1", "squeue": ""}
        slurm |= {"sinfo": "echo n1 idle", "scontrol": "echo n1"}
        (self.folder / "bin").mkdir()
        for name, script in slurm.items():
            (self.folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (self.folder / "bin" / name).chmod(0o755)
        self.env["PATH"] = f"{self.folder}/bin:{self.env['PATH']}"

    def sweep_file(self, **sweep):
        (self.folder / "s.json").write_text(json.dumps(sweep))

    def test_each_command_needs_only_the_config_and_names_the_model_once(self):
        self.sweep_file(defaults={"model": SINGLE, "ranks": 1}, matrix={"seq": [8, 16]})
        for words in [
            plan(SINGLE),
            run(SINGLE),
            "sweep s.json --list",
            "submit s.json --print",
            "submit --each-node n1 verify --print --ranks 2 --model " + SINGLE,
            f"verify --model {SINGLE} --ranks 2 --strategy zero1 --seq 8",
            f"comm --like {SINGLE} --ranks 2 --list",
            f"exec --model {SINGLE} -- true",
        ]:
            with self.subTest(words):
                shutil.rmtree(self.cache, ignore_errors=True)
                done = self.parorch(words)
                line = rf"{SINGLE}: Llama, \S+ parameters, \d+ layers, width \d+"
                self.assertRegex(done.stderr, line)
                self.assertEqual(done.stderr.count(" parameters, "), 1)
                self.assertNotRegex(done.stdout, line)
        self.assertEqual({Path(r.path).name for r in self.hub.requests}, {"config.json"})

    def test_a_record_does_not_depend_on_the_cache(self):
        first = json.loads(self.parorch(run(SINGLE)).stdout)
        self.fetch(HF_HOME="elsewhere")
        self.hub.requests.clear()
        second = json.loads(self.parorch(run(SINGLE), HF_HOME="elsewhere").stdout)
        self.assertEqual(self.hub.requests, [])
        self.assertEqual(first["config"]["model"], SINGLE)
        for name in ("id", "inputs", "config", "loss", "model_size"):
            self.assertEqual(first[name], second[name])

    def test_a_path_wins(self):
        shutil.copytree(REFERENCE / "gpt2-odd", self.folder / SINGLE)
        self.assertIn("GPT-2", self.parorch(plan(SINGLE)).stderr)
        self.assertEqual(self.hub.requests, [])

    def test_finetune_trains_the_ids_weights(self):
        by_folder = json.loads(self.parorch(finetune(REFERENCE / "llama3-odd", "a")).stdout)
        by_id = json.loads(self.parorch(finetune(SHARDED, "b")).stdout)
        self.assertEqual(by_id["loss"], by_folder["loss"])
        self.assertEqual(by_id["config"]["model"], SHARDED)
        self.assertEqual(
            json.loads((self.folder / "b/model/tokenizer.json").read_text()), TOKENIZER
        )
        self.assertTrue((self.folder / "b/model/preprocessor_config.json").exists())
        again = json.loads(self.parorch(finetune(SHARDED, "c"), HF_HOME="elsewhere").stdout)
        self.assertEqual(again["id"], by_id["id"])
        self.assertIn("already done", self.parorch(finetune(SHARDED, "b")).stderr)

    def test_finetune_checks_its_flags_before_the_weights_come(self):
        self.refused(f"finetune --model {SINGLE}", "--tokens")
        self.assertEqual(self.hub.downloads(), [])

    def test_a_command_goes_on_without_its_model(self):
        keys = {"model": "acme/later", "command": ["echo", "{model}"], "ranks": 1}
        self.sweep_file(defaults=keys, matrix={"batch": [1, 2, 4]})
        done = self.parorch("sweep s.json --json --out a")
        self.assertEqual(len(self.hub.requests), 1)
        self.assertIn("left to the command", done.stderr)
        self.hub.publish("acme/later", self.files)
        readable = json.loads(self.parorch("sweep s.json --json --out b").stdout)
        for without, with_model in zip(json.loads(done.stdout), readable, strict=True):
            self.assertEqual((without["status"], without["parameters"]), ("ok", None))
            self.assertGreater(with_model["parameters"], 0)
            self.assertEqual(without["id"], with_model["id"])

    def test_submit_fetches_before_it_queues(self):
        self.env["HF_TOKEN"] = TOKEN
        self.sweep_file(defaults={"ranks": 1, "backend": "cpu", "seq": 8, "steps": 1})
        self.refused("submit s.json --model acme/none", "was not found")
        self.assertFalse((self.folder / "queued").exists())

        self.parorch(f"submit s.json --model {SINGLE} --out out")
        self.assertEqual(set((self.folder / "queued").read_text().split()), {"config.json"})
        for path in (self.folder / "out").rglob("*"):
            self.assertFalse(path.is_file() and TOKEN in path.read_text(), path)
        snapshot = next((self.folder / "out").rglob("*.sweep"))
        self.parorch(f"sweep {snapshot} --out out --strict", HF_ENDPOINT=self.silent_address())

    def test_make_tokens_takes_an_id(self):
        if not all(map(importlib.util.find_spec, ("numpy", "tokenizers"))):
            self.skipTest("python3 lacks numpy or tokenizers")
        config = json.loads(self.files["config.json"]) | {"eos_token_id": 1}
        self.hub.publish(SINGLE, self.files | {"config.json": json.dumps(config).encode()})
        (self.folder / "text").write_text("a")
        command = [ROOT / "scripts/make_tokens.py", SINGLE, "text", "-o", "t.npy"]
        done = self.finish(self.start(sys.executable, *command, PATH=str(PARORCH.parent)))
        self.assertEqual(done.stdout, "t.npy: 2 tokens\n")
        self.assertEqual(self.hub.downloads(), [])


if __name__ == "__main__":
    if not PARORCH.with_name("parorch-fetch").exists():
        print("SKIPPED: parorch was built without libcurl")
        sys.exit(77)
    result = unittest.main(exit=False).result
    for test, reason in result.skipped:
        print(f"SKIPPED {test.id().removeprefix('__main__.')}: {reason}")
    sys.exit(not result.wasSuccessful())
