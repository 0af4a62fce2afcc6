#!/usr/bin/env python3
"""Drives report's page in headless Chromium, with made-up records, a plan and real runs.

page_test.py PARORCH [FOLDER]: the folder keeps the pages, and screenshots, narrow and wide.
"""

import copy
import itertools
import json
import random
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from browser import Browser, find_chromium

Record = dict[str, Any]
STORED = Path(__file__).parent.parent / "data/results/schema1/results.json"
MARKUP = "</template></script><img src=x onerror=\"document.title='run'\"> & '"
MODELS = {"125M": 0.125, "1.3B": 1.3, "2.7B": 2.7, "6.7B": 6.7, "10B": 10}
# The share of the model's state that a rank holds, and the layout's speed.
LAYOUTS = {
    "zero0": (1, 1),
    "zero3": (0.25, 0.9),
    "megatron_tp4_pp1": (0.25, 0.75),
    "megatron_tp2_pp2": (0.25, 0.6),
}


def made_up(count: int) -> list[Record]:
    """Five models under four layouts; past 20, with other lengths and bucket sizes too."""
    _, out_of_memory, ok = json.loads(STORED.read_text())
    chance = random.Random(1)
    records: list[Record] = []
    cases = itertools.product(range(25, 50), (512, 1024, 2048, 4096), MODELS, LAYOUTS)
    for bucket_mb, seq, model, layout in itertools.islice(cases, count):
        size, (share, speed) = MODELS[model], LAYOUTS[layout]
        state_gb = size * share
        record = copy.deepcopy(ok if 16 * state_gb < 80 else out_of_memory)
        record.update(id=str(len(records)), model_size=model, parameters=size * 1e9, seq_len=seq)
        record.update(strategy=layout, gpu="Made-up GPU")
        record["config"].update(model=model, seq=seq, bucket_mb=bucket_mb, memory_limit=None)
        record["config"]["strategy"] = layout.split("_")[0]
        record["machine"]["devices"] = [{"name": "Made-up GPU", "memory_bytes": 80e9}]
        record["mem_profile"].update(
            weights_gb=2 * state_gb,
            gradients_gb=2 * state_gb,
            optimizer_states_gb=12 * state_gb,
            activations_gb=size * seq / 1024,
        )
        if record["status"] == "ok":
            ms = size * seq / 16 / speed * chance.uniform(0.98, 1.02)
            record["step_ms"] = {"median": ms, "samples": [0.99 * ms, ms, 1.01 * ms]}
            record["throughput_samples_per_sec"] = 8e3 / ms
            record["peak_gpu_mem_gb"] = sum(record["mem_profile"].values())
            record["prediction"] = {"hardware": "made up", "step_ms": ms * chance.gauss(1, 0.05)}
            for rank in record["breakdown"]:
                parts = rank["categories_ms"]
                parts.update({name: part * ms / rank["step_ms"] for name, part in parts.items()})
        records.append(record)
    return records


# Texts that leave their figure, and legends that touch a curve, a mark, a bar or another text.
MISPLACED = """all('svg text').filter(text => {
  const own = text.getBoundingClientRect(), svg = text.ownerSVGElement;
  const frame = svg.getBoundingClientRect();
  if (own.left < frame.left || own.right > frame.right || own.bottom > frame.bottom) return true;
  return text.matches('[data-legend]') && [...svg.children].some(other => {
    const box = other.getBoundingClientRect();
    return other !== text && !other.matches('.paper') && box.left < own.right &&
      box.right > own.left && box.top < own.bottom - 1 && box.bottom > own.top + 1;
  });
}).map(text => text.textContent)"""


class PageTest(unittest.TestCase):
    browser: Browser
    parorch: str
    folder: Path
    keeps_screenshots: bool

    def show(self, name: str, records: list[Record], *options: str) -> Path:
        source, page = self.folder / f"{name}.json", self.folder / f"{name}.html"
        source.write_text(json.dumps(records))
        self.call("report", str(source), "--html", str(page), *options)
        return self.look_at(name, page)

    def call(self, *words: str) -> str:
        command = [self.parorch, *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def look_at(self, name: str, page: Path) -> Path:
        for scheme, width in (("dark", 400), ("light", 1280)):
            self.browser.open(page, scheme, width, 2600 if self.keeps_screenshots else 900)
            self.assertTrue(self.browser.evaluate("root.scrollWidth <= innerWidth"))
            if name != "markup":
                self.assertEqual(self.browser.evaluate(MISPLACED), [])
            if self.keeps_screenshots:
                self.browser.screenshot(self.folder / f"{name}-{scheme}.png")
        return page

    def tearDown(self) -> None:
        self.assertEqual(self.browser.seen("Runtime.exceptionThrown"), [])
        self.assertEqual(self.browser.seen("Log.entryAdded"), [])
        self.assertEqual(len(self.browser.seen("Network.requestWillBeSent")), 1)
        self.assertTrue(self.browser.evaluate("root.scrollWidth <= innerWidth"))

    def test_one_record(self) -> None:
        page = self.show("one", made_up(1))
        self.assertIn("the only layout tried", self.browser.texts(".pick")[0])
        self.assertRegex(self.browser.texts("code")[0], "^parorch run --model 125M --backend cpu ")
        ink = "getComputedStyle(one('svg text')).fill"
        in_light = self.browser.evaluate(ink)
        self.browser.open(page, "dark", width=400)
        self.assertNotEqual(self.browser.evaluate(ink), in_light)
        self.browser.click("#theme")
        self.assertEqual(self.browser.evaluate(ink), in_light)

    def test_twenty_records(self) -> None:
        self.show("twenty", made_up(20))
        browser = self.browser
        winners = browser.texts(".pick > :nth-child(2) strong")
        self.assertEqual(winners, ["zero0", "zero0", "zero0", "zero3", "zero3"])
        self.assertEqual(browser.texts(".grid .oom"), ["OOM", "OOM"])
        self.assertEqual(len(browser.texts("figure svg")), 4)

        browser.click(".grid .oom")
        self.assertIn("rank 0 exited with code 1", browser.texts("dialog pre")[0])
        self.assertIn("shard it over more devices", browser.texts("dialog .hint")[0])
        browser.click("dialog form button")
        self.assertEqual(browser.texts("dialog"), [])

        for descending in (True, False):
            browser.click("#configs th:nth-child(5)")
            *speeds, first_failed, second_failed = browser.texts("#configs td:nth-child(5)")
            self.assertEqual(speeds, sorted(speeds, key=float, reverse=descending))
            self.assertEqual([first_failed, second_failed], ["-", "-"])

        browser.click("#search")
        browser.call("Input.insertText", text="10b ZERO")
        self.assertCountEqual(browser.texts("#configs td:nth-child(3)"), ["zero0", "zero3"])
        browser.evaluate("one('#outcome').value = 'OOM'; one('#outcome').oninput()")
        self.assertEqual(browser.texts("#count"), ["1 of 20"])
        browser.click("#configs tbody tr:not([hidden])")
        self.assertEqual(browser.texts("dialog h3"), ["10B · zero0"])

    def test_two_thousand_records(self) -> None:
        self.show("many", made_up(2000))
        browser = self.browser
        self.assertEqual(browser.texts("#count"), ["2000 of 2000"])
        self.assertEqual(browser.texts(".pick h3"), ["125M"] * 4)
        browser.click("#tabs button:last-child")
        self.assertEqual(browser.texts(".pick h3"), ["10B"] * 4)
        browser.click("#search")
        browser.call("Input.insertText", text="zero3 bucket_mb=31")
        self.assertEqual(len(browser.texts("#configs tbody tr")), 20)

    def test_models_sort_by_size_where_only_the_name_gives_it(self) -> None:
        records = made_up(20)
        for record in records:
            del record["parameters"]
        self.show("named", records)
        self.browser.click("#configs th:nth-child(1)")
        models = self.browser.texts("#configs td:nth-child(1)")
        self.assertEqual(list(dict.fromkeys(models)), list(MODELS))

    def test_a_plan(self) -> None:
        page = self.folder / "plan.html"
        words = "plan --model 6.7B --ranks 8 --hardware A40 --stack megatron --json --html"
        best = json.loads(self.call(*words.split(), str(page)))[0]
        self.look_at("plan", page)
        speed = self.browser.texts(".picks strong")[0]
        self.assertAlmostEqual(float(speed), best["tokens_per_sec"] / 8, delta=1)
        self.assertRegex(self.browser.texts("[data-legend]")[-1], r"limit, 4\d\.\d GB")
        self.browser.click("th:nth-child(2)")
        speeds = self.browser.texts("td:nth-child(2)")
        self.assertEqual(speeds, sorted(speeds, key=float, reverse=True))
        tips = self.browser.evaluate("all('svg path title').map(tip => tip.textContent)")
        self.assertIn(f": {speed} tokens/s/GPU, ", tips[-1])

    def test_a_tune(self) -> None:
        out, page = self.folder / "tune", self.folder / "tune.html"
        words = "tune --model tiny --ranks 2 --backend cpu --steps 2 --trials 3 --json --out"
        trials = json.loads(self.call(*words.split(), str(out)))["trials"]
        self.call("report", str(out), "--html", str(page))
        for shown in (out / "report.html", page):
            self.look_at("tune", shown)
            labels = [text for text in self.browser.texts("#trials text") if text[1:3] == ". "]
            self.assertEqual(
                [label.split()[:2] for label in labels],
                [[f"{i}.", trial["strategy"]] for i, trial in enumerate(trials, 1)],
            )

    def test_a_fine_tune(self) -> None:
        model, out = STORED.parents[2] / "reference/llama3-odd", self.folder / "fine-tune"
        words = "finetune --backend cpu --seq 12 --batch 2 --steps 6 --held-out 2 --json --model"
        tokens = str(model / "tokens.bin")
        printed = self.call(*words.split(), str(model), "--tokens", tokens, "--out", str(out))
        self.look_at("fine-tune", out / "report.html")
        self.assertEqual(self.browser.texts("#loss [data-legend]"), ["training", "held out"])
        held_out = json.loads(printed)["finetune"]["held_out"]
        self.assertEqual(
            self.browser.evaluate("all('#loss svg title').map(tip => tip.textContent)"),
            [f"step {point['step']}: {point['loss']:.4f}" for point in held_out],
        )

    def test_markup_stays_text(self) -> None:
        records = made_up(20)[12:14]
        for record in records:
            record.update(model_size=MARKUP, gpu=MARKUP, engine=MARKUP, notes=[MARKUP])
            record["strategy"] += MARKUP
            record["config"]["model"] = record["machine"]["cpu"] = MARKUP
        records[0].update(error=MARKUP, failure={"evidence": [MARKUP], "hint": MARKUP})
        self.show("markup", records, "--title", MARKUP, "--svg", str(self.folder / "svg"))
        self.browser.click(".grid .oom")
        for selector in ("h1", ".pick h3", "dialog pre", "dialog .hint"):
            self.assertEqual(self.browser.texts(selector), [MARKUP])
        self.assertEqual(
            self.browser.evaluate("[document.images.length, all('script').length]"), [0, 1]
        )
        for name in ("throughput", "memory", "time", "prediction"):
            self.assertIn(
                MARKUP, ElementTree.parse(self.folder / f"svg/{name}.svg").getroot().itertext()
            )


def main() -> int:
    chromium = find_chromium()
    if chromium is None:
        print("SKIPPED the page in a browser: Chromium is not installed")
        return 77
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        PageTest.parorch = sys.argv[1]
        PageTest.keeps_screenshots = len(sys.argv) > 2
        PageTest.folder = Path(sys.argv[2] if PageTest.keeps_screenshots else scratch)
        PageTest.browser = Browser(chromium, Path(scratch) / "profile")
        try:
            return 0 if unittest.main(argv=sys.argv[:1], exit=False).result.wasSuccessful() else 1
        finally:
            PageTest.browser.close()


if __name__ == "__main__":
    sys.exit(main())
