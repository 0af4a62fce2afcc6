#!/usr/bin/env python3
"""scripts/make_tokens.py, on a tokenizer with Llama 3's form and special ids."""

import argparse
import bz2
import csv
import gzip
import importlib.util
import io
import itertools
import json
import lzma
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

try:
    import numpy as np
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
except ImportError as missing:
    print(f"SKIPPED: make_tokens.py needs {missing.name}")
    sys.exit(77)

SCRIPT = Path(__file__).parents[2] / "scripts/make_tokens.py"
PARSER = argparse.ArgumentParser()
PARSER.add_argument("--parorch", type=Path, default=SCRIPT.parents[1] / "build/bin/parorch")
OPTIONS, REST = PARSER.parse_known_args()
BEGIN, END = 128000, 128001
RECORDS = [
    {"instruction": "Add {these}.", "input": "1, 2", "output": "3 é"},
    {"instruction": "Greet.", "input": "", "output": "hi"},
]


class Folder(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        vocab = {letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
        vocab |= {"hi": 100000, "<b>": BEGIN, "<e>": END}
        self.tokenizer = Tokenizer(models.BPE(vocab, [("h", "i")]))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.post_processor = processors.TemplateProcessing(
            single="<b> $A", special_tokens=[("<b>", BEGIN)]
        )
        self.tokenizer.save(str(self.folder / "tokenizer.json"))
        (self.folder / "config.json").write_text(json.dumps({"eos_token_id": [END, 128009]}))

    def make(self, name: str, text: str | bytes, *flags: str) -> subprocess.CompletedProcess[str]:
        data = text.encode("utf-8", "surrogateescape") if isinstance(text, str) else text
        (self.folder / name).write_bytes(data)
        command = [sys.executable, str(SCRIPT), ".", name, "-o", "out.npy", *flags]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def load(self, name: str = "out.npy") -> "np.ndarray":
        return np.load(self.folder / name)

    def ids(self, name: str, text: str | bytes, *flags: str) -> list[int]:
        run = self.make(name, text, *flags)
        self.assertEqual(run.returncode, 0, run.stderr)
        return self.load().tolist()


class MakeTokensTest(Folder):
    def test_long_text_is_what_the_tokenizer_gives_at_once(self) -> None:
        text = "hi there\n\n  and, é!\n" * 8000
        self.make("a.txt", text)
        self.assertEqual(self.load().dtype, np.uint32)
        self.assertEqual(self.load().tolist(), [*self.tokenizer.encode(text).ids, END])

    def test_only_the_answers_count(self) -> None:
        self.make("a.json", json.dumps(RECORDS), "--mask-prompts")
        ids, mask = self.load(), self.load("out.mask.npy")
        self.assertEqual(self.tokenizer.decode(ids[mask == 1].tolist()), "3 é<e>hi<e>")
        self.assertEqual(
            self.tokenizer.decode(ids[mask == 0].tolist()),
            "<b>### Instruction:\nAdd {these}.\n\n### Input:\n1, 2\n\n### Response:\n"
            "<b>### Instruction:\nGreet.\n\n### Response:\n",
        )
        self.make("a.json", json.dumps(RECORDS))
        self.assertFalse((self.folder / "out.mask.npy").exists())

    def test_packing_keeps_a_record_in_one_sample(self) -> None:
        lines = "\n".join(json.dumps(record) for record in RECORDS * 3)
        self.make("a.jsonl", lines, "--pack", "48", "--template", "Q: {instruction}\\nA: ")
        ids, mask = self.load(), self.load("out.mask.npy")
        starts, ends = np.flatnonzero(ids == BEGIN), np.flatnonzero((ids == END) & (mask == 1))
        self.assertEqual((starts // 48).tolist(), [0, 0, 1, 1, 2, 2])
        self.assertEqual((ends // 48).tolist(), [0, 0, 1, 1, 2, 2])
        self.assertIn("Q: Add {these}.\n\n1, 2\nA: 3", self.tokenizer.decode(ids.tolist()))
        self.assertEqual(self.load("out.offsets.npy").tolist(), [*starts, len(ids)])

    def test_a_template_applies_to_prompts_too(self) -> None:
        ids = self.ids("a.jsonl", '{"prompt": "a", "completion": "b"}', "--template", "Q{prompt}:")
        self.assertEqual(self.tokenizer.decode(ids), "<b>Qa:b<e>")

    def test_saved_forms_give_the_same_ids(self) -> None:
        records = [*RECORDS, {"instruction": 'a;b, "c"\nd\u2028', "input": "", "output": "e"}]
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)

        def table(separator: str) -> str:
            text = io.StringIO()
            writer = csv.DictWriter(text, list(records[0]), delimiter=separator)
            writer.writeheader()
            writer.writerows(records)
            return text.getvalue()

        wanted = self.ids("a.jsonl", lines)
        for name, data in (
            ("a.jsonl.gz", gzip.compress(lines.encode())),
            ("a.JSONL.bz2", bz2.compress(lines.encode())),
            ("a.json.xz", lzma.compress(json.dumps(records, indent=1).encode("utf-16"))),
            ("lines.json", "\ufeff\n" + lines.replace("\n", "\r\n")),
            ("lines.txt", lines.replace("\n", "\r")),
            ("list", json.dumps(records, indent=1)),
            ("a.csv", "\ufeff" + table(";")),
            ("a.tsv", table("\t")),
        ):
            self.assertEqual(self.ids(name, data), wanted, name)

    def test_unused_fields_are_named(self) -> None:
        run = self.make("a.json", json.dumps([RECORDS[1] | {"history": [["a", "b"]]}]))
        self.assertIn("not used: history\n", run.stdout)

    def test_bad_input_names_its_place(self) -> None:
        for name, text, flags, words in (
            ("a.jsonl", '{"text": "a"}\n{"instruction": "b"}', [], 'line 2, needs text under "out'),
            ("a.json", '[{"question": 1}]', [], "record 1, has no"),
            ("a.json", "[", [], "is not valid JSON"),
            ("a.txt", "", [], "no text"),
            ("a.txt", "\udcff", [], "not UTF-8"),
            ("a.txt", "hi", ["--mask-prompts"], "needs records"),
            ("a.txt", "hi", ["--template", "{instruction}"], "here are none"),
            ("a.txt", "hi".encode("utf-16-le"), [], "UTF-16"),
            ("a.gz", gzip.compress(b"hi")[:-4], [], "cut short"),
            ("a.zst", b"\x28\xb5\x2f\xfd", [], "zstd"),
            ("a.csv", "text\na,b", [], "line 2, has 2 cells"),
        ):
            run = self.make(name, text, *flags)
            self.assertEqual(run.returncode, 2)
            self.assertIn(words, run.stderr)
            self.assertFalse((self.folder / "out.npy").exists())


def chat(*contents: str) -> list[dict[str, Any]]:
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": content} for content in contents]


CHAT = [{"role": "system", "content": "yes"}, *chat("Say yes", "yes", "é?", " é\n")]
ASKS = "{% if add_generation_prompt %}<t>assistant\n{% endif %}"
HEADED = (
    "{{ bos_token }}{% for m in messages %}<t>{{ m.role }}\n{{ m.content | trim }}"
    "{{ m.tool_calls[0].function | tojson if m.tool_calls }}</t>\n{% endfor %}" + ASKS
)
TAGGED = """{% for m in messages %}
  {{- '<t>' + m.role }}:{% if m.role == 'assistant' %}
    {%- generation %} {{ m.content }}{{ eos_token }}
{% endgeneration -%}
  {% else %}{{ m.content }}{% endif %}
{% endfor %}"""
# The system's words go into the last question, and there is no generation prompt.
MOVING = (
    "{% for m in messages %}{% if m.role == 'user' %}"
    "[{{ messages[0].content if messages[0].role == 'system' and loop.revindex <= 2 }}"
    "{{ m.content }}]{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% endif %}{% endfor %}"
)
# Only the last answer keeps its reasoning.
FORGETTING = (
    "{% for m in messages %}<t>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}</t>\n{% endfor %}" + ASKS
)
PEER = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(".")
chat, templates = json.load(sys.stdin)
options = {"return_dict": True, "return_assistant_tokens_mask": True}
print(json.dumps([dict(tokenizer.apply_chat_template(chat, chat_template=t, **options))
                  for t in templates]))
"""


@unittest.skipUnless(importlib.util.find_spec("jinja2"), "chat templates need jinja2")
class ChatTest(Folder):
    def setUp(self) -> None:
        super().setUp()
        vocab = {letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
        self.tokenizer.model = models.BPE(vocab | {"Ġy": len(vocab)}, [("Ġ", "y")])
        self.tokenizer.add_special_tokens(["<b>", "<e>", "<t>", "</t>"])
        self.tokenizer.post_processor = processors.TemplateProcessing(
            single="<b> $A", special_tokens=[("<b>", self.tokenizer.token_to_id("<b>"))]
        )
        self.tokenizer.save(str(self.folder / "tokenizer.json"))
        (self.folder / "config.json").unlink()
        self.use(HEADED)

    def use(self, template: Any) -> None:
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
        config |= {"bos_token": "<b>", "eos_token": "<e>"}
        (self.folder / "tokenizer_config.json").write_text(json.dumps(config))

    def counted(self, record: dict[str, Any], *flags: str) -> list[str]:
        ids = self.ids("a.jsonl", json.dumps(record), "--mask-prompts", *flags)
        runs = itertools.groupby(zip(ids, self.load("out.mask.npy"), strict=True), lambda p: p[1])
        return [self.tokenizer.decode([i for i, _ in run], False) for bit, run in runs if bit]

    def test_each_answer_counts_with_its_end_token(self) -> None:
        self.assertEqual(self.counted({"messages": CHAT}), ["yes</t>", "é</t>"])
        self.assertEqual(
            self.tokenizer.decode(self.load().tolist(), False),
            "<b><t>system\nyes</t>\n<t>user\nSay yes</t>\n<t>assistant\nyes</t>\n"
            "<t>user\né?</t>\n<t>assistant\né</t>\n",
        )
        self.assertEqual(
            self.counted({"messages": chat("<t>assistant\n", "a</t>b")}), ["a</t>b</t>"]
        )
        self.use([{"name": "default", "template": MOVING}])
        self.assertEqual(self.counted({"messages": CHAT}), ["yes<e>", " é\n<e>"])
        (self.folder / "chat_template.jinja").write_text(FORGETTING.replace("\n", "\r\n"))
        thoughts = chat("a", "<think>b</think>c", "d", "<think>e</think>f")
        self.assertEqual(self.counted({"messages": thoughts}), ["c</t>", "<think>e</think>f</t>"])

    def test_generation_tags_decide_where_there_are_any(self) -> None:
        (self.folder / "own.jinja").write_text(TAGGED)
        counted = self.counted({"messages": CHAT}, "--chat-template", "own.jinja")
        self.assertEqual(counted, [" yes<e>\n", "  é\n<e>\n"])

    def test_tokens_and_tagged_masks_are_those_of_transformers(self) -> None:
        python = SCRIPT.parents[1] / ".deps/pytorch/bin/python3"
        if not python.exists():
            self.skipTest("there is no transformers in .deps/pytorch")
        templates = [HEADED, MOVING, FORGETTING, TAGGED, TAGGED.replace("{{ eos_token }}\n", "")]
        peer = subprocess.run(
            [python, "-I", "-c", PEER],
            input=json.dumps([CHAT, templates]).encode(),
            cwd=self.folder,
            capture_output=True,
        )
        self.assertEqual(peer.returncode, 0, peer.stderr)
        for template, wanted in zip(templates, json.loads(peer.stdout), strict=True):
            self.use(template)
            self.counted({"messages": CHAT})
            self.assertEqual(self.load().tolist(), wanted["input_ids"])
            if "endgeneration" in template:
                self.assertEqual(self.load("out.mask.npy").tolist(), wanted["assistant_masks"])

    def test_other_forms_of_a_conversation(self) -> None:
        wanted = self.ids("a.jsonl", json.dumps({"messages": CHAT}))
        names = {"user": "human", "assistant": "gpt"}
        shared = [{"from": names[m["role"]], "value": m["content"]} for m in CHAT[1:]]
        parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
        for record in ({"system": "yes", "conversations": shared}, {"messages": parts}):
            self.assertEqual(self.ids("a.json", json.dumps([record])), wanted)
        self.assertEqual(self.counted({"prompt": CHAT[:-1], "completion": CHAT[-1:]}), ["é</t>"])
        self.assertEqual(self.load().tolist(), wanted)
        self.assertEqual(self.counted(RECORDS[1], "--template", "chat"), ["hi</t>"])
        call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "<"}}]}
        turns = [CHAT[1], call, {"role": "tool", "content": "4"}, CHAT[2]]
        self.assertEqual(self.counted({"messages": turns}), ['{"name": "<"}</t>', "yes</t>"])

    @unittest.skipUnless(importlib.util.find_spec("pyarrow"), "parquet needs pyarrow")
    def test_parquet(self) -> None:
        import pyarrow.parquet

        records = [{"messages": CHAT}, {"messages": [CHAT[1] | {"name": "n"}, CHAT[2]]}]
        file = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
        wanted = self.ids("a.json", json.dumps(records))
        self.assertEqual(self.ids("a.parquet", file.getvalue()), wanted)
        self.assertIn("not a complete parquet", self.make("a.parquet", file.getvalue()[:-9]).stderr)

    def test_finetune_makes_its_tokens_once(self) -> None:
        config = {"model_type": "gpt2", "vocab_size": 300, "n_embd": 16, "n_layer": 1, "n_head": 2}
        (self.folder / "config.json").write_text(json.dumps(config))
        lines = "\n".join(json.dumps({"messages": chat("Why?", "So" * n)}) for n in range(1, 9))
        self.ids("a.gz", gzip.compress(lines.encode()), "--mask-prompts", "--pack", "64")

        def finetune(*flags: str) -> subprocess.CompletedProcess[str]:
            usual = "finetune --model . --backend cpu --seq 64 --steps 2 --isolate-records --json"
            command = [OPTIONS.parorch.absolute(), *usual.split(), *flags]
            return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

        direct = finetune("--data", "a.gz", "--out", "direct")
        self.assertEqual(direct.returncode, 0, direct.stderr)
        by_hand = finetune("--tokens", "out.npy", "--out", "by-hand")
        self.assertEqual(json.loads(direct.stdout)["loss"], json.loads(by_hand.stdout)["loss"])
        shutil.copy(self.folder / "a.gz", self.folder / "b.gz")
        again = finetune("--data", "b.gz", "--out", "direct").stderr
        self.assertIn("already done", again)
        self.assertNotIn("making tokens", again)
        (self.folder / "b.gz").write_text('{"question": "a"}\n{"text": "b"}')
        refused = finetune("--data", "b.gz", "--out", "direct")
        self.assertEqual(refused.returncode, 2)
        self.assertIn("line 1, has no", refused.stderr)

    def test_a_bad_conversation_names_its_place(self) -> None:
        for template, turns, words in (
            (HEADED, [{"role": "critic", "content": "a"}], "line 1, has a turn whose role is 'cr"),
            (HEADED, [{"role": "user", "content": [{"type": "image"}]}], "is not text"),
            (HEADED, chat("a"), "no turn of the assistant's"),
            (MOVING, [{"role": "assistant", "tool_calls": [{}]}], "would leave out"),
            ("{{ raise_exception('Alternate!') }}", CHAT, "refused by the chat template: Altern"),
            (None, CHAT, "has no chat template"),
        ):
            self.use(template)
            run = self.make("a.jsonl", json.dumps({"messages": turns}), "--mask-prompts")
            self.assertEqual(run.returncode, 2)
            self.assertIn(words, run.stderr)


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *REST])
