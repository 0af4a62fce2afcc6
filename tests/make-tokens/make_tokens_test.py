#!/usr/bin/env python3
"""scripts/make_tokens.py, on a tokenizer with Llama 3's form and special ids."""

import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

try:
    import numpy as np
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
except ImportError as missing:
    print(f"SKIPPED: make_tokens.py needs {missing.name}")
    sys.exit(77)

SCRIPT = Path(__file__).parents[2] / "scripts/make_tokens.py"
BEGIN, END = 128000, 128001
RECORDS = [
    {"instruction": "Add {these}.", "input": "1, 2", "output": "3 é"},
    {"instruction": "Greet.", "input": "", "output": "hi"},
]


class MakeTokensTest(unittest.TestCase):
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

    def make(self, name: str, text: str, *flags: str) -> subprocess.CompletedProcess[str]:
        (self.folder / name).write_text(text, "utf-8", "surrogateescape")
        command = [sys.executable, str(SCRIPT), ".", name, "-o", "out.npy", *flags]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def load(self, name: str = "out.npy") -> "np.ndarray":
        return np.load(self.folder / name)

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

    def test_bad_input_names_its_place(self) -> None:
        for name, text, flags, words in (
            ("a.jsonl", '{"text": "a"}\n{"instruction": "b"}', [], 'line 2, needs text under "out'),
            ("a.json", '[{"question": 1}]', [], "record 1, has no"),
            ("a.json", "[", [], "is no JSON"),
            ("a.txt", "", [], "no text"),
            ("a.txt", "\udcff", [], "not UTF-8"),
            ("a.txt", "hi", ["--mask-prompts"], "needs records"),
        ):
            run = self.make(name, text, *flags)
            self.assertEqual(run.returncode, 2)
            self.assertIn(words, run.stderr)
            self.assertFalse((self.folder / "out.npy").exists())


if __name__ == "__main__":
    unittest.main()
