#!/usr/bin/env python3
"""What finetune saves must give, in transformers and PEFT, the held-out loss that it reported."""

import json
import shutil
import subprocess

from support import PROGRAMS, ROOT, Case, main, needs

REFERENCES = ROOT / "tests/data/reference"
SEQ = 32


@needs("torch", "transformers", "peft")
class SavedTest(Case):
    @classmethod
    def setUpClass(cls):
        cls.judge = cls.enterClassContext(
            subprocess.Popen(
                ["python3", PROGRAMS / "held_out_loss.py"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )

    def finetune(self, model, flags, out="out", code=0):
        tokens = (REFERENCES / "qwen2-tiny/tokens.bin").read_bytes()
        # Ids below 100, which every vocabulary here has.
        ids = bytes(0 if i % 2 else byte % 100 for i, byte in enumerate(tokens))
        (self.folder / "train.bin").write_bytes(ids)
        (self.folder / "held.bin").write_bytes(ids[: 2 * (4 * SEQ + 1)])
        done = self.parorch(
            *f"finetune --json --backend cpu --threads 1 --seq {SEQ} --global-batch 4 --steps 6"
            f" --lr 3e-3 --tokens train.bin --held-out-tokens held.bin --out {out} {flags}".split(),
            *("--model", REFERENCES / model),
        )
        self.assertEqual(done.returncode, code, done.stderr)
        return json.loads(done.stdout) if code == 0 else done.stderr

    def assert_loss(self, folder, entry):
        asked = {"folder": str(folder), "tokens": str(self.folder / "held.bin"), "seq": SEQ}
        print(json.dumps(asked), file=self.judge.stdin, flush=True)
        answer = json.loads(self.judge.stdout.readline())
        self.assertIsInstance(answer, float, answer)
        self.assertAlmostEqual(answer, entry["loss"], delta=2e-5)

    def assert_saved(self, record, inside=""):
        held_out = record["finetune"]["held_out"]
        self.assertLess(held_out[-1]["loss"], held_out[0]["loss"] - 1e-3)
        self.assert_loss(f"{record['finetune']['saved']}/{inside}", held_out[-1])

    def test_whole_models(self):
        for model, layout in {
            "gpt-neox-tiny": "--ranks 4 --tp 2 --strategy zero3",
            "gemma2-tiny": "--ranks 2 --strategy zero1",
            "gemma3-tiny": "--pp 2",
            "phi3-longrope": "--tp 2",
            "olmo3-yarn": "--tp 2 --sequence-parallel",
            "qwen2-sliding": "--tp 4",
            "granite-scaled": "",
        }.items():
            with self.subTest(model):
                record = self.finetune(model, layout, out=model)
                self.assertEqual(record["trainable_parameters"], record["parameters"])
                self.assert_saved(record)

    def test_mixtures_of_experts(self):
        for model, layout in {
            "mixtral-tiny": "--ranks 2 --ep 2",
            "qwen2-moe-dense": "--ranks 4 --ep 2 --tp 2",
            "qwen3-moe-tiny": "--ranks 4 --ep 2 --strategy zero3",
            "olmoe-tiny": "--pp 2 --router-loss 0.01",
            "deepseek-v3-tiny": "--ranks 4 --ep 4 --strategy zero1",
            "gpt-oss-clamped": "--ranks 4 --ep 2 --tp 2 --strategy zero2",
        }.items():
            with self.subTest(model):
                self.assert_saved(self.finetune(model, layout, out=model))

    def test_adapters_beside_experts(self):
        for model in ("deepseek-v3-yarn", "qwen2-moe-dense", "gpt-oss-tiny", "mixtral-tiny"):
            with self.subTest(model):
                record = self.finetune(model, "--lora-rank 2 --merge --ranks 2 --ep 2", out=model)
                self.assert_saved(record)
                self.assert_saved(record, "adapter")

    def test_prediction_layers_are_left_out(self):
        model = shutil.copytree(REFERENCES / "deepseek-v3-tiny", self.folder / "short")
        config = json.loads((model / "config.json").read_text()) | {"num_hidden_layers": 3}
        (model / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 0}))
        self.assertIn("not part of the model", self.finetune(model, "", code=2))
        (model / "config.json").write_text(json.dumps(config))
        self.assert_saved(self.finetune(model, ""))
        (model / "model.safetensors").unlink()
        self.assert_saved(self.finetune(model, "", out="random"))

    def test_new_adapters(self):
        for model, flags in {
            "qwen3-tiny": "--lora-rank 4 --ranks 2 --strategy zero3",
            "llama-biases": "--lora-rank 1 --lora-targets v_proj,down_proj --pp 2",
            "gpt2-lora": "--lora-rank 4 --lora-alpha 2.5 --lora-targets mlp.c_proj,c_attn --tp 2",
        }.items():
            with self.subTest(model):
                record = self.finetune(model, flags, out=model)
                self.assertLess(record["trainable_parameters"], record["parameters"] / 4)
                self.assert_loss(REFERENCES / model, record["finetune"]["held_out"][0])
                self.assert_saved(record)
                self.assertFalse((self.folder / model / "model/model.safetensors").exists())

    def test_stored_adapters_go_on_and_merge(self):
        for model in ("gpt2-lora", "gpt-neox-serial", "phi3-longrope", "llama-biases"):
            with self.subTest(model):
                flags = f"--adapter {REFERENCES / model}/adapter --merge --tp 2"
                record = self.finetune(model, flags, out=model)
                self.assert_saved(record)
                self.assert_saved(record, "adapter")

    def test_a_saved_adapter_can_be_merged_later(self):
        record = self.finetune("qwen2-tiny", "--lora-rank 2")
        self.assertIn(
            "--steps 1 --lr 0", self.finetune("qwen2-tiny", "--lora-rank 2 --merge", code=2)
        )
        self.finetune("qwen2-tiny", "--adapter out/model --merge --steps 1 --lr 0", out="merged")
        self.assert_loss(self.folder / "merged/model", record["finetune"]["held_out"][-1])

    def test_resuming_under_another_layout(self):
        for model, flags in (
            ("gpt-neox-tiny", ""),
            ("gpt-neox-tiny", "--lora-rank 4 --merge"),
            ("qwen3-tiny", f"--adapter {REFERENCES}/qwen3-tiny/adapter"),
        ):
            with self.subTest(model=model, flags=flags):
                alone = self.finetune(model, f"{flags} --fresh", out="alone")
                killed = "--ranks 4 --tp 2 --strategy zero3 --checkpoint-every 2 --fault kill@1:5"
                self.finetune(model, f"{flags} {killed} --fresh", code=1)
                files = (self.folder / "out/checkpoints").glob("*/*.safetensors")
                stored = b"".join(file.read_bytes() for file in files)
                self.assertEqual(b"master/layers.0.input_layernorm" in stored, not flags)
                record = self.finetune(model, f"{flags} --pp 2")
                self.assertEqual(record["finetune"]["resumed_from"], 4)
                self.assert_saved(record)
                # Another micro-batch alone moves this by 2e-5, as Adam magnifies rounding.
                ends = [each["finetune"]["held_out"][-1]["loss"] for each in (alone, record)]
                self.assertAlmostEqual(*ends, delta=2e-4)

    def test_other_adapters_do_not_resume(self):
        self.finetune("qwen2-tiny", "--lora-rank 4 --checkpoint-every 2 --fault kill@0:3", code=1)
        self.assertIn("lora_rank 4 (now 2)", self.finetune("qwen2-tiny", "--lora-rank 2", code=2))
        self.assertIn("other contents of model", self.finetune("qwen2-tiny", "", code=2))

    def test_adapters_on_random_weights(self):
        bare = self.folder / "bare"
        bare.mkdir()
        shutil.copy(REFERENCES / "qwen2-tiny/config.json", bare)
        flags = f"--adapter {REFERENCES}/qwen2-tiny/adapter"
        alone = self.finetune(bare, flags, out="alone")["finetune"]["held_out"]
        self.finetune(bare, f"{flags} --checkpoint-every 2 --fault kill@0:3", code=1)
        resumed = self.finetune(bare, f"{flags} --tp 2")["finetune"]["held_out"]
        self.assertAlmostEqual(resumed[-1]["loss"], alone[-1]["loss"], delta=2e-5)
        new = self.finetune(bare, "--lora-rank 4", out="new")["finetune"]["held_out"]
        whole = self.finetune(bare, "", out="whole")["finetune"]["held_out"]
        self.assertAlmostEqual(new[0]["loss"], whole[0]["loss"], delta=1e-6)
        self.assertIn("--merge needs", self.finetune(bare, f"{flags} --merge", out="no", code=2))

    def test_an_adapter_of_another_model_is_refused(self):
        told = self.finetune("qwen3-tiny", f"--adapter {REFERENCES}/qwen2-tiny/adapter", code=2)
        self.assertIn("adapter_config.json with this model", told)

    def test_multimodal(self):
        for number, flags in enumerate(("", "--lora-rank 2", "--adapter 1/model --merge")):
            with self.subTest(flags):
                record = self.finetune("../multimodal/gemma3", flags, out=str(number))
                self.assert_saved(record)


if __name__ == "__main__":
    main()
