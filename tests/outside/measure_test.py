#!/usr/bin/env python3
"""measure, step_pattern and launcher own, on the CPU."""

import json
import re
import subprocess

from support import EXAMPLES, PROGRAMS, ROOT, Case, main, needs

DDP = PROGRAMS / "ddp.py"
FEW = "--warmup 2 --steps 7"


@needs("torch")
class Measure(Case):
    def test_every_way_of_stepping_counts_once(self):
        for way in ("plain", "several", "in-parts", "by-turns"):
            with self.subTest(way):
                record = self.execute(f"--measure --ranks 2 {FEW}", "python3", DDP, way)
                self.assert_timed(record, self.own_ms(record))
                self.assertEqual(len(self.own_ms(record, "rank1.log")), 9)
                self.assertEqual([peak > 1e7 for peak in record["figures"]["peak_bytes"]], [1, 1])
                self.assertIsNone(record["throughput_samples_per_sec"])

    def test_a_program_that_ends_early_is_ok_and_says_so(self):
        record = self.execute(f"--measure {FEW} --batch 8 --seq 10", "python3", DDP, "short")
        self.assertEqual(len(record["step_ms"]["samples"]), 2)
        self.assertAlmostEqual(record["tokens_per_sec"], 80e3 / record["step_ms"]["median"])
        self.assertIn("ended by itself after 4 steps", record["notes"][0])

    def test_own_sitecustomize_and_a_script_that_sets_pythonpath(self):
        (self.folder / "sitecustomize.py").write_text("print('my own start')")
        record = self.execute(
            "--measure --warmup 0 --steps 2", "sh", "-c", f"PYTHONPATH=. python3 {DDP}"
        )
        self.assertEqual(len(record["step_ms"]["samples"]), 2)
        self.assertEqual(self.log(record).count("my own start"), 1)

    def test_a_failure_after_the_steps_is_a_note(self):
        record = self.execute("--measure --warmup 1 --steps 2", "python3", DDP, "fails-late")
        self.assertRegex(record["notes"][0], "after the timed steps.*the disk is full")

    def test_a_python_out_of_reach_is_named(self):
        record = self.execute("--measure", "python3", "-I", DDP, "short")
        self.assertIsNone(record["step_ms"])
        self.assertIn("-I", record["notes"][0])

    @needs("transformers")
    def test_a_program_that_reports_too_keeps_its_loss(self):
        program = ROOT / "examples/train_pytorch.py"
        record = self.execute(f"--measure --model tiny {FEW}", "python3", program)
        self.assertEqual((len(record["step_ms"]["samples"]), len(record["loss"])), (7, 9))


@needs("torch")
class Accumulation(Case):
    command = ["python3", PROGRAMS / "accumulates.py", "{micro_batch}"]

    def run_with(self, keys, count):
        command = json.dumps([*map(str, self.command), count])
        done = self.parorch(
            *f"run --json --measure --warmup 1 --steps 2 {keys} --command".split(), command
        )
        return json.loads(done.stdout)

    def test_a_script_that_does_not_accumulate_gets_no_false_throughput(self):
        record = self.run_with("--batch 4 --micro-batch 1", "1")
        self.assertEqual(record["status"], "invalid")
        self.assertIn("one backward pass", record["error"])
        self.assertIn("{microbatches}", record["failure"]["hint"])
        without_batch = self.run_with("--micro-batch 1", "1")
        self.assertEqual(without_batch["status"], "ok")
        self.assertIn("one backward pass", json.dumps(without_batch["notes"]))

    def test_a_script_may_work_out_the_count_itself(self):
        self.assertEqual(self.run_with("--batch 4 --micro-batch 1", "4")["status"], "ok")

    def test_accumulation_on_top_of_the_batch_is_noted(self):
        self.command = [*self.command[:-1], "{batch}"]
        self.assertIn("ran 2 backward passes", json.dumps(self.run_with("--batch 4", "2")["notes"]))
        self.assertNotIn("backward", json.dumps(self.run_with("--batch 4", "1")["notes"]))
        table = " ".join(self.parorch("report", "results").stdout.split())
        self.assertEqual(table.count("see note"), 1)
        doubled = re.search(r"2 backward passes.* its speed is ([\d.]+)% of best", table)
        shown = re.search(r"see note [\d.]+ ([\d.]+)%", table)
        self.assertAlmostEqual(float(doubled[1]), 2 * float(shown[1]), delta=0.2)

    def test_no_winner_is_named_while_accumulation_leaves_it_open(self):
        command = ["python3", str(PROGRAMS / "accumulates.py"), "{batch}", "{count}"]
        defaults = {"command": command, "measure": True, "warmup": 1, "steps": 3, "batch": 4}
        sweep = {"defaults": defaults, "matrix": {"params.count": [1, 4]}}
        (self.folder / "s.json").write_text(json.dumps(sweep))
        self.parorch("sweep", "s.json", "--out", "out")
        text = " ".join(self.parorch("report", "out").stdout.split())
        self.assertIn("no winner is certain: accumulates.py count=4 is faster if", text)
        self.assertNotIn("fastest:", text)
        (ranking,) = json.loads(self.parorch("report", "out", "--json").stdout)["rankings"]
        self.assertIsNone(ranking["winner"])
        self.assertEqual([row["winner"] for row in ranking["layouts"]], [False, False])
        self.parorch("report", "out", "--html", "page.html")
        self.assertIn(">No winner</strong>", (self.folder / "page.html").read_text())

    def test_exec_takes_nothing_from_braces_and_says_so(self):
        done = self.parorch("exec", "--json", "--ranks", "1", "--", "echo", "{seq}", "{batch}")
        self.assertIn("exec leaves {batch} as it is", done.stderr)
        record = json.loads(done.stdout)
        self.assertEqual((record["seq_len"], record["batch_size"]), (None, None))

    def test_tune_says_that_a_step_pattern_checks_no_accumulation(self):
        words = "tune --next --model tiny --ranks 2 --pp 2 --step-pattern step -- train.sh"
        silent = ((["{microbatches}"], False), (["{global_batch}"], False))
        for more, said in ([], True), (["{batch}"], True), *silent:
            done = self.parorch(*words.split(), "{micro_batch}", *more)
            self.assertEqual("must accumulate gradients" in done.stderr, said, done.stderr)

    def test_a_launchers_own_number_of_ranks_is_not_held_against_it(self):
        torchrun = ["python3", "-m", "torch.distributed.run", "--nproc-per-node=2"]
        self.command = [*torchrun, *self.command[1:]]
        record = self.run_with("--launcher own --global-batch 8 --micro-batch 4", "1")
        self.assertEqual(record["status"], "ok")

    def test_tune_does_not_crown_the_step_that_does_least(self):
        layouts = {"matrix": {"micro_batch": [1, 4]}}
        (self.folder / "s.json").write_text(json.dumps(layouts))
        words = "tune s.json --json --model tiny --ranks 1 --warmup 1 --steps 2 --trials 2 --"
        done = self.parorch(*words.split(), *self.command, 1)
        self.assertEqual(json.loads(done.stdout)["best"]["config"]["micro_batch"], 4)

    def test_tune_says_when_the_model_cannot_be_the_scripts(self):
        words = "tune --model 125M --ranks 1 --batch 4 --warmup 1 --steps 2 --trials 1 --"
        done = self.parorch(*words.split(), *self.command, "{microbatches}")
        self.assertIn("far from the prediction", done.stderr)


@needs("torch")
class OwnLauncher(Case):
    def test_torchrun_follows_ranks(self):
        record = self.execute(f"--launcher own --measure --ranks 2 {FEW}", "torchrun", DDP)
        self.assert_timed(record, self.own_ms(record))
        self.assertEqual(self.log(record, "launcher.log").count("step 8:"), 2)

    def test_ranks_follows_the_launcher_unless_given(self):
        command = ("torchrun", "--standalone", "--nproc-per-node=2", DDP)
        keys = ["--launcher=own", "--batch=3", "--steps=3", r"--step-pattern=step \d+:"]
        record = self.execute(keys, *command)
        self.assertEqual((record["num_gpus"], record["config"]["global_batch"]), (2, 6))
        self.assertEqual(len(record["step_ms"]["samples"]), 3)
        record = self.execute("--launcher own --ranks 3", *command, status="invalid")
        self.assertIn("runs as 2 ranks, and ranks is 3", record["error"])
        record = self.execute("--measure", *command, status="invalid")
        self.assertIn("--launcher own", record["failure"]["hint"])

    def test_the_prediction_is_for_the_launchers_ranks(self):
        profile = json.loads((ROOT / "hardware/A40.json").read_text()) | {"backend": "cpu"}
        (self.folder / "cpu.json").write_text(json.dumps(profile))
        keys = "--launcher own --measure --steps 2 --model tiny --stack fsdp --hardware cpu.json"
        command = ("torchrun", "--standalone", "--nproc-per-node=2", DDP)
        found, told = (self.execute(keys + ranks, *command) for ranks in ("", " --ranks 2"))
        self.assertEqual(found["prediction"]["step_ms"], told["prediction"]["step_ms"])

    def test_a_job_is_not_timed_beside_its_copies(self):
        command = f"torchrun --standalone --nproc-per-node=2 {DDP}"
        done = self.parorch("exec", "--measure", "--ranks=2", "--", *command.split())
        self.assertEqual((done.returncode, "--launcher own" in done.stderr), (2, True))
        record = self.execute("--measure --ranks 2", "sh", "-c", command, status="invalid")
        self.assertIn("two processes train as rank", record["error"])

    def test_a_ranks_script_may_run_other_pythons(self):
        def wrapped(keys, script, status="ok"):
            command = ("torchrun", "--no-python", "sh", "-c", f"python3 -c 'import no' || {script}")
            return self.execute(["--launcher=own", "--ranks=2", *keys], *command, status=status)

        keys = ["--warmup=2", "--steps=4", r"--step-pattern=step \d+"]
        loop = "for i in $(seq 999); do sleep 0.2; echo step $i; done"
        self.assertGreater(wrapped(keys, loop)["step_ms"]["median"], 150)
        record = wrapped([], f"python3 {PROGRAMS}/fails.py SIGSEGV; exit $?", status="crash")
        self.assertEqual((record["failure"]["rank"], "SIGSEGV" in record["error"]), (1, True))

    def test_a_launcher_that_hangs_after_its_ranks(self):
        script = "RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 python3 -c pass; sleep 600"
        self.execute("--launcher own --stall-timeout 2", "sh", "-c", script, status="timeout")

    def test_spawned_ranks(self):
        (self.folder / "spawn.py").write_text(
            "import time, torch.multiprocessing as mp\n"
            "def train(rank): time.sleep(600) if rank == 0 else {}['key']\n"
            "if __name__ == '__main__': mp.spawn(train, nprocs=2)"
        )
        record = self.execute("--launcher own --ranks 2", "python3", "spawn.py", status="crash")
        self.assertEqual(record["failure"]["rank"], 1)

    @needs("transformers", "accelerate")
    def test_trainer_under_accelerate(self):
        record = self.execute(
            "--launcher own --measure --warmup 3 --steps 25",
            *["accelerate", "launch", "--multi_gpu", "--num_processes", "2", "--main_process_port"],
            *(15_000 - self.folder.stat().st_ino % 4000, EXAMPLES / "trainer.py"),
            *["--size", "tiny", "--seq", "256", "--micro-batch", "8", "--accumulate", "3"],
        )
        self.assertEqual(record["num_gpus"], 2)
        self.assertEqual(len(self.own_ms(record)), 28)
        self.assert_timed(record, self.own_ms(record))

    def test_the_rank_at_fault(self):
        for how, status, words in (
            ("raise", "crash", "KeyError"),
            ("oom", "OOM", "out of memory"),
            ("SIGSEGV", "crash", "SIGSEGV"),
            ("SIGKILL", "crash", "SIGKILL"),
            ("SIGSTOP", "timeout", "stopped by a signal"),
        ):
            with self.subTest(how):
                keys = "--launcher own --ranks 3 --stall-timeout 12"
                record = self.execute(keys, "torchrun", PROGRAMS / "fails.py", how, status=status)
                self.assertEqual(record["failure"]["rank"], 1)
                self.assertIn(words, record["error"])
                self.assertEqual(self.log(record, "rank2.log"), "this is rank 2\n")

    def test_ranks_that_are_not_python(self):
        command = ("torchrun", "--no-python", "sh", "-c", "[ $RANK = 1 ] && exit 3; sleep 600")
        record = self.execute("--launcher own --ranks 2", *command, status="crash")
        self.assertEqual(record["failure"]["rank"], 1)

    def test_a_launcher_that_fails_blames_no_rank(self):
        record = self.execute("--launcher own --ranks 2", "torchrun", "--nonsense", status="crash")
        self.assertIsNone(record["failure"]["rank"])
        self.assertTrue(record["error"].startswith("the launcher"), record["error"])


class StepPattern(Case):
    def read(self, pattern, lines, *keys, status="ok"):
        (self.folder / "output").write_text("".join(f"{line}\n" for line in lines))
        keys = ["--warmup=1", "--steps=2", f"--step-pattern={pattern}", *keys]
        return self.execute(keys, "sh", "-c", "cat output; sleep 600", status=status)

    def test_a_c_program_that_never_flushes(self):
        (self.folder / "train.cpp").write_text(
            """#include <chrono>
            #include <cstdio>
            #include <thread>
            int main() {
              for (int step = 0;; ++step) {
                const auto start = std::chrono::steady_clock::now();
                std::this_thread::sleep_for(std::chrono::milliseconds(100));
                std::printf("step %d: %.3f ms\\n", step,
                            (std::chrono::steady_clock::now() - start).count() / 1e6);
              }
            }"""
        )
        subprocess.run(["c++", "train.cpp", "-o", "train"], cwd=self.folder, check=True)
        record = self.execute([*FEW.split(), r"--step-pattern=^step \d+"], "./train")
        self.assert_timed(record, self.own_ms(record))
        self.assertLess(len(self.own_ms(record)), 20)

    def test_the_manuals_patterns(self):
        manual = (ROOT / "docs/your-script.md").read_text()
        patterns = dict(re.findall(r"^(Megatron-LM|torchtitan|nanotron) +(.+)$", manual, re.M))
        lines = {
            "Megatron-LM": " [2026-01-02 03:04:05] iteration {0:8}/    5000 | consumed samples: 32 "
            "| elapsed time per iteration (ms): 1082.{0} | learning rate: 8.672E-06 | global batch "
            "size:    16 | lm loss: {0}.500000E+00 | loss scale: 1.0 | grad norm: 3.089 |",
            "torchtitan": "[rank0]:[titan] 2026-01-02 03:04:05,678 - root - INFO - \033[31mstep: "
            "{0:2}  \033[32mloss:  {0}.50000  \033[33mgrad_norm:  1.2345  \033[36mmemory: "
            "12.50GiB(15.80%)  \033[34mtps: 5,123\033[39m\nvalidate step:  1  loss:  9.0000  "
            "memory: 70.00GiB(1%)",
            "nanotron": "01/02 03:04:05 [INFO|DP=0|PP=0|TP=0]: iteration: {0} / 100 | "
            "consumed_tokens: 4.19M | time_per_iteration_ms: 1.2K | lm_loss: {0}.5 | lr: 0.0003",
        }
        records = {
            name: self.read(patterns[name], [line.format(step) for step in range(1, 6)])
            for name, line in lines.items()
        }
        for name, record in records.items():
            self.assertEqual(record["loss"], [1.5, 2.5, 3.5], name)
        self.assertEqual(records["Megatron-LM"]["step_ms"]["samples"], [1082.2, 1082.3])
        self.assertAlmostEqual(records["torchtitan"]["peak_gpu_mem_gb"], 12.5 * 2**30 / 1e9)
        self.assertIn("came at once", " ".join(records["nanotron"]["notes"]))

    def test_groups(self):
        pattern = r"took (?P<s>\S+) s, (?<memory_gb>\S+) GB(?:, (?<loss>\S+))?"
        lines = ["took 9 s, 1 GB", "took 1,200.5 s, 3.5 GB", "took 2e-1 s, 2 GB"]
        record = self.read(pattern, lines, "--ranks=2")
        self.assertEqual(record["step_ms"]["samples"], [1200500, 200])
        self.assertEqual(record["peak_gpu_mem_gb"], 3.5)
        self.read(pattern, ["took 1 s, 1 GB, nan"] * 3, status="diverged")
        for text in ("1.2K", "0,5", "-1"):
            record = self.read(pattern, [f"took {text} s, 1 GB"], status="invalid")
            self.assertIn(f'group s took "{text}"', record["error"])

    def test_a_pattern_that_never_matches_is_the_hint(self):
        record = self.read("nothing", ["step 1"], "--stall-timeout=1", status="timeout")
        self.assertIn("matched no line", record["failure"]["hint"])

    def test_bad_patterns_are_refused_before_anything_runs(self):
        for pattern, words in (("step (", "not a regular expression"), ("(?<sec>1)", "named sec")):
            done = self.parorch("exec", "--step-pattern", pattern, "--", "touch", "ran")
            self.assertEqual(done.returncode, 2)
            self.assertIn(words, done.stderr)
        self.assertFalse((self.folder / "ran").exists())

    def test_a_failure_before_the_last_step_counts(self):
        script = "echo step; echo step; exit 3"
        self.execute("--step-pattern step --warmup 1 --steps 2", "sh", "-c", script, status="crash")
        self.execute("--step-pattern step --warmup 1 --steps 1", "sh", "-c", script)


class Sweeps(Case):
    def sweep(self, defaults, matrix, *flags):
        (self.folder / "sweep.json").write_text(
            json.dumps({"defaults": defaults, "matrix": matrix})
        )
        done = self.parorch("sweep", "sweep.json", *flags)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done

    def timed(self, **keys):
        (self.folder / "train.sh").write_text('while :; do echo "took $1"; sleep 0.01; done')
        command = ["sh", "train.sh", "{ms}"]
        return {"command": command, "step_pattern": r"took (?<ms>\d+)", "steps": 3, **keys}

    def test_ranked_by_step_time_and_shown_without_labels(self):
        done = self.sweep(self.timed(), {"params.ms": [50, 20]})
        self.assertIn("ranked by step time", done.stdout)
        self.assertRegex(done.stdout, r"fastest: train.sh ms=20, 2.50x")
        report = self.parorch("report", "results/sweep", "--json").stdout
        self.assertEqual(json.loads(report)["rankings"][0]["layouts"][0]["ranked_by"], "step_ms")
        self.assertIn("Steps a second", (self.folder / "results/sweep/report.html").read_text())
        compared = self.parorch("compare", "results/sweep", "results/sweep").stdout
        for text in (done.stdout, done.stderr, report, compared):
            self.assertNotRegex(text, "125M|zero0|fp32|batch 4|samples/s")

    def test_ranked_by_tokens_with_a_model_of_its_own(self):
        keys = self.timed(model="Qwen/Qwen3-8B", global_batch=8, seq=40_000, ranks=2)
        done = self.sweep(keys, {"params.ms": [50, 20], "tp": [2]})
        self.assertIn("ranked by tokens/s", done.stdout)
        self.assertRegex(done.stdout, r"Qwen/Qwen3-8B on .*(.|\n)*tp2 ms=20 +ok +8000000")

    def test_batch_sizes_are_compared_by_throughput(self):
        sizes = [{"batch": 2, "params": {"ms": 20}}, {"batch": 16, "params": {"ms": 40}}]
        done = self.sweep(self.timed(), {"size": sizes})
        table = done.stdout.split("the best layout for each batch size")[1]
        self.assertRegex(table, r"\n +16 .* 400\S* +100.0%.*\n +2 .* 100\S* +25.0%")

    def test_a_microbatch_as_large_as_the_batch_is_named(self):
        done = self.sweep({"command": ["true"], "batch": 4}, {"micro_batch": [2, 4]})
        self.assertIn("true micro_batch=4", done.stderr)

    def test_a_batch_that_was_given_is_named(self):
        self.assertIn("true batch=2", self.sweep({"command": ["true"]}, {"batch": [2, 8]}).stderr)

    def test_an_edited_script_is_run_again_and_an_output_is_no_edit(self):
        (self.folder / "train.sh").write_text('echo ran >> "${1#*=}"')
        (self.folder / "log").write_text("")
        keys = {"command": ["sh", "-c", "sh train.sh --log=log"]}
        self.sweep(keys, {"seed": [1]})
        (self.folder / "train.sh").touch()
        self.assertIn("already done", self.sweep(keys, {"seed": [1]}).stderr)
        (self.folder / "train.sh").write_text("echo again >> log")
        self.assertIn("train.sh has changed", self.sweep(keys, {"seed": [1]}).stderr)
        self.assertEqual((self.folder / "log").read_text(), "ran\nagain\n")

    def test_placeholders(self):
        script = 'IFS=/; echo "$*" >> words; [ "$0" = "$NODE_RANK:$PET_MASTER_PORT" -a -z "$RANK" ]'
        words = [
            "{sequence_parallel?--sp}",
            "{flag?--tp={tp}}",
            "{empty}",
            "",
            "{measure}",
            "-x",
            "{empty}",
        ]
        command = ["sh", "-c", script, "{node_rank}:{master_port}", *words]
        keys = {"command": command, "launcher": "own", "tp": 2}
        keys["params"] = {"empty": "", "measure": "mine", "flag": True}
        self.sweep(keys, {"sequence_parallel": [True, False]}, "--strict")
        self.assertEqual(
            (self.folder / "words").read_text(), "--sp/--tp=2//mine/-x/\n--tp=2//mine/-x/\n"
        )


main()
