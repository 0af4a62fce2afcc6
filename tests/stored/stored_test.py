#!/usr/bin/env python3
"""What commit 1c44c11 wrote still opens and resumes. The one argument is parorch's path."""

import csv
import json
import shutil
import sys
import tempfile
import unittest

from workspace import FINETUNES, STOPPED_AT, STORED, Workspace, read_json

PARORCH = sys.argv.pop(1)
EXPECTED = read_json(STORED / "expected.json")


def column(records, name):
    return [record[name] for record in records]


class Case(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.work = Workspace(PARORCH, folder.name)

    def restore(self, name, to=None):
        return shutil.copytree(STORED / name, self.work.folder / (to or name))

    def assert_extends(self, new, old, place):
        """Every old field keeps its value and its type. New fields may come."""
        if isinstance(old, dict) and isinstance(new, dict):
            for name, value in old.items():
                self.assertIn(name, new, place)
                self.assert_extends(new[name], value, f"{place}.{name}")
        else:
            self.assertEqual(json.dumps(new), json.dumps(old), place)

    def assert_close(self, got, wanted, tolerance):
        self.assertEqual(len(got), len(wanted))
        for new, old in zip(got, wanted, strict=True):
            self.assertAlmostEqual(new / old, 1, delta=tolerance, msg=f"{got} against {wanted}")


class Interfaces(Case):
    def test_config_ids_are_unchanged(self):
        self.assertEqual(self.work.ids(), EXPECTED["ids"])

    def test_the_job_of_an_outside_program_keeps_every_field(self):
        for new, old in zip(self.work.jobs(), EXPECTED["jobs"], strict=True):
            with self.subTest(model=old["config"]["model"]):
                self.assert_extends(new, old, "job")


class Results(Case):
    def setUp(self):
        super().setUp()
        self.folder = self.restore("results")
        self.stored = read_json(self.folder / "results.json")

    def test_status_shows_each_outcome(self):
        configs = self.work.json("status results")["configs"]
        self.assertEqual(
            column(configs, "status"),
            ["ok"] * 4 + ["OOM", "crash", "diverged", "invalid", "ok", "crash"],
        )

    def test_merge_changes_no_record(self):
        for path in ("results", "results/results.json", "results/runs"):
            self.assertEqual(self.work.json(f"merge {path}"), self.stored, path)

    def test_two_folders_merge_into_a_third(self):
        other = read_json(self.restore("half-finished") / "results.json")
        self.work.run("merge results half-finished --out both")
        merged = read_json(self.work.folder / "both/results.json")
        self.assertCountEqual(merged, self.stored + other)

    def test_report_shows_every_record(self):
        done = self.work.run("report results --csv all.csv --html all.html")
        self.assertNotIn("warning", done.stderr)
        with open(self.work.folder / "all.csv") as file:
            rows = list(csv.DictReader(file))
        self.assertCountEqual(column(rows, "status"), column(self.stored, "status"))
        for words in ("zero3", "megatron_tp2_pp1", "llama-pad", "trainer", "OOM", "diverged"):
            self.assertIn(words, done.stdout)
            self.assertIn(words, (self.work.folder / "all.html").read_text())

    def test_compare_reads_the_breakdowns(self):
        a, b = (next(self.folder.glob(f"runs/tiny-{name}-*")) for name in ("zero3", "*tp2_pp1"))
        found = self.work.json(f"compare results/runs/{a.name} results/runs/{b.name}")
        self.assertTrue(found["verdict"])


class HalfFinishedSweep(Case):
    SWEEP = "sweep inputs/half-finished.json --out half-finished --json"

    def setUp(self):
        super().setUp()
        self.folder = self.restore("half-finished")
        self.stored = read_json(self.folder / "results.json")
        self.planned = read_json(self.folder / "progress/planned")

    def resume(self):
        done = self.work.run(self.SWEEP)
        records = json.loads(done.stdout)
        self.assertEqual(column(records, "id"), column(self.planned, "id"))
        self.assertEqual(column(records, "status"), ["ok", "OOM", "ok", "ok"])
        return records, done.stderr

    def test_status_shows_what_is_left(self):
        configs = self.work.json("status half-finished")["configs"]
        self.assertEqual(column(configs, "status"), ["ok", "OOM", None, None])

    def test_another_build_runs_every_config_and_keeps_the_old_records(self):
        records, said = self.resume()
        self.assertIn("another build", said)
        self.assertCountEqual(read_json(self.folder / "results.json"), self.stored + records)
        (old,) = (record for record in self.stored if record["status"] == "ok")
        self.assert_close(records[0]["loss"], old["loss"], 1e-5)

    def test_the_same_build_would_run_only_the_rest(self):
        here = self.work.json("run --model tiny --backend cpu --steps 1 --out here")["machine"]
        (self.folder / "results.json").unlink()
        for file in self.folder.glob("runs/*/1/record.json"):
            file.write_text(json.dumps(read_json(file) | {"machine": here}))
        records, _ = self.resume()
        self.assertCountEqual(column(records[:2], "started"), column(self.stored, "started"))


class HardwareProfile(Case):
    def setUp(self):
        super().setUp()
        shutil.copy(STORED / "hardware.json", self.work.folder)

    def test_plan_predicts_from_it(self):
        predicted = self.work.predicted_ms()
        wanted = EXPECTED["predicted_ms"]
        # Loose enough for a better simulator, but not for a profile that is misread.
        self.assert_close([predicted[name] for name in wanted], list(wanted.values()), 0.1)

    def test_a_run_records_its_prediction(self):
        keys = "--model tiny --backend cpu --threads 1 --seq 16 --steps 1"
        record = self.work.json(f"run {keys} --hardware hardware.json --out out")
        self.assertEqual(
            record["prediction"]["hardware"], read_json(STORED / "hardware.json")["name"]
        )


class Checkpoints(Case):
    def assert_resumes(self, name, layout):
        """Within the rounding of another processor's matrix multiplications."""
        self.restore(f"finetunes/{name}", name)
        record = self.work.finetune(name, f"{layout} --out {name}")
        wanted = EXPECTED["finetunes"][name]
        self.assertEqual(record["finetune"]["resumed_from"], STOPPED_AT)
        self.assert_close(record["loss"], wanted["loss"][STOPPED_AT:], 1e-5)
        self.assert_close(record["grad_norm"], wanted["grad_norm"][STOPPED_AT:], 1e-4)
        held_out = record["finetune"]["held_out"]
        self.assertEqual(column(held_out, "step"), column(wanted["held_out"], "step"))
        self.assert_close(column(held_out, "loss"), column(wanted["held_out"], "loss"), 1e-5)
        self.assertTrue((self.work.folder / name / "model/model.safetensors").exists())
        return record

    def test_each_goes_on_to_the_losses_of_its_own_build(self):
        for name, (_, layout) in FINETUNES.items():
            with self.subTest(name):
                record = self.assert_resumes(name, layout)
                self.assertEqual(record["id"], EXPECTED["finetunes"][name]["id"])

    def test_each_resumes_on_one_rank(self):
        for name in FINETUNES:
            with self.subTest(name):
                self.assert_resumes(name, "--ranks 1")


if __name__ == "__main__":
    unittest.main()
