#!/usr/bin/env python3
"""--project of a command. Without a GPU, all of it but NCCL's calls is tried over Gloo."""

import unittest
from pathlib import Path

from support import PARORCH, PROGRAMS, Case, main, needs, python_can

ALONE = PROGRAMS / "alone.py"
HAS_GPU = python_can("import torch; assert torch.cuda.is_available()")
HAS_STANDIN = (Path(PARORCH).parents[1] / "lib/parorch/preload/libparorch-standin.so").exists()
on_gpu = unittest.skipUnless(HAS_GPU, "there is no GPU")


class WithoutGpu(Case):
    def test_it_says_that_it_needs_one(self):
        done = self.parorch("exec", "--project", "--ranks", 8, "--", "true")
        self.assertEqual(done.returncode, 2)
        self.assertIn("no GPU here", done.stderr)


@needs("torch")
@unittest.skipUnless(HAS_STANDIN, "the stand-in was not built")
class Projected(Case):
    env = {} if HAS_GPU else {"CUDA_VISIBLE_DEVICES": "0"}

    def project(self, keys, *command, status="ok"):
        keys = f"--project --backend cuda --hardware H100 {keys}"
        record = self.execute(keys, *command, status=status)
        self.assertEqual(record["timing"], "projected")
        return record

    def test_collectives_among_512_ranks(self):
        record = self.project("--ranks 512", "python3", ALONE, "collectives")
        self.assertEqual((record["num_gpus"], len(record["step_ms"]["samples"])), (512, 5))
        self.assertEqual(record["projection"]["bubble_ms"], 0)

    @on_gpu
    def test_times_are_the_profiles(self):
        record = self.project("--ranks 16", "python3", ALONE, "all_reduce")
        # By docs/hardware.md: 1 GB on the H100 profile's rings, of 30 steps across two nodes.
        wire_us = (2 * 15 / 16 * 1e6 / (8 * 45), 7 / 8 * 1e6 / 370)
        latency_us = (4 * 10 + 30 * 4) + 3 * 4
        total_ms = (latency_us + sum(us + (25 * us) ** 0.5 for us in wire_us)) / 1e3
        self.assertAlmostEqual(record["projection"]["communication_ms"], total_ms)
        self.assertGreater(record["step_ms"]["median"], total_ms)

    @on_gpu
    def test_memory_limit_counts_cuda_and_nccl(self):
        command = ("python3", ALONE, "all_reduce")
        needed_gb = self.project("--ranks 16", *command)["device_gb"]
        self.assertGreater(needed_gb, 1 + 0.67 + 2 * 0.4)
        self.project(f"--ranks 16 --memory-limit {needed_gb + 0.1}GB", *command)
        self.project(f"--ranks 16 --memory-limit {needed_gb - 0.1}GB", *command, status="OOM")

    def test_stages_get_real_shapes_and_a_bubble(self):
        record = self.project("--ranks 8 --pp 2", "python3", ALONE, "pipeline")
        projection = record["projection"]
        self.assertEqual(projection["forward_passes"], 4)
        own_ms = max(projection["stage_ms"])
        self.assertAlmostEqual(record["step_ms"]["median"] / own_ms, 5 / 4, delta=0.05)
        peaks = record["figures"]["peak_bytes"]
        self.assertEqual([rank for rank, peak in enumerate(peaks) if peak], [0, 4])

    def test_pytorchs_pipelines(self):
        record = self.project("--ranks 3 --pp 3", "python3", ALONE, "pipelining")
        self.assertEqual(record["projection"]["forward_passes"], 6)

    def test_launchers_wait_for_no_node(self):
        for keys, launcher in (
            ("--launcher own", "torchrun --nnodes 8 --nproc-per-node 8 --node-rank 0"),
            ("", "torchrun --standalone --nproc-per-node 8"),
        ):
            record = self.project(f"--ranks 64 {keys}", *launcher.split(), ALONE, "seat")
            self.assertEqual(self.log(record, "stage0/rank0.log").count("rank 0 of 64, local"), 1)

    def test_what_cannot_be_answered_is_named(self):
        cases = [
            ("--ranks 4", "unknown_object", "an object from rank 1"),
            ("--ranks 4", "unknown_integers", "torch.int64 [3] from rank 1"),
            ("--ranks 4", "unknown_key", "address of rank 1"),
            ("--ranks 4", "unknown_call", "calls ncclCommShrink"),
            ("--ranks 4", "pipeline", "pass --pp 2"),
            ("--ranks 4 --pp 2", "seat", "no pipeline message"),
        ] + [("--ranks 4", "without_nccl", "without NCCL")] * (not HAS_GPU)
        for keys, name, words in cases:
            with self.subTest(name):
                record = self.project(keys, "python3", ALONE, name, status="invalid")
                self.assertIn(words, f"{record['error']} {record['failure']['hint']}")
                self.assertIsNone(record["step_ms"])
        record = self.project("", "torchrun", "--nproc-per-node=8", ALONE, status="invalid")
        self.assertIn("--ranks 8", record["failure"]["hint"])
        record = self.project("--ranks 4", "true", status="invalid")
        self.assertIn("nothing to project", record["error"])
        record = self.project(
            "--ranks 4 --step-pattern y",
            "sh",
            "-c",
            "while echo y; do sleep 0.02; done",
            status="invalid",
        )
        self.assertIn("without NCCL", record["error"])


main()
