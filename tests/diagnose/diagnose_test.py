#!/usr/bin/env python3
"""parorch diagnose, on the logs of tests/data/failures and on logs in each launcher's form.

The messages follow the libraries' wording; the cases are model-labelled.
"""

import gzip
import itertools
import json
import re
import signal
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

CASES = Path(__file__).resolve().parents[1] / "data/failures"
LOGS = sorted((CASES / "logs").glob("*.log"))
PARORCH = Path(sys.argv.pop(1)).resolve()

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU {} has a total"
LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [192.0.2.1]:5"
BANNER = "W0314 09:02:11.1 40 run.py:793] Setting OMP_NUM_THREADS environment variable for each\n"
NOTICE = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-03-14T13:15:41 {}***\n"


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def raised(exception, rank=None):
    text = f'Traceback (most recent call last):\n  File "train.py", line 9, in f\n{exception}\n'
    return text if rank is None else prefixed(f"[rank{rank}]: ", text)


def steps(first, last):
    return "".join(f"step {step} loss 2.5\n" for step in range(first, last))


def watchdog(rank, call="ALLREDUCE", elements=8, prefix=True):
    return (f"[rank{rank}]:" if prefix else "") + (
        f"[E314 09:26:53.5 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective "
        f"operation timeout: WorkNCCL(SeqNum=9, OpType={call}, NumelIn={elements}, "
        "Timeout(ms)=600000) ran for 600018 milliseconds before timing out.\n"
    )


def torchrun(failed, code=1, first=0, size=4, host="n1", traceback="To enable traceback see"):
    """What torchrun prints when those local ranks have failed, and it stops the others."""
    text = "".join(
        f"W0314 09:03:18.7 40 api.py:897] Sending process {100 + local} closing signal SIGTERM\n"
        for local in range(size)
        if local not in failed
    )
    text += f"E0314 09:03:18.9 40 api.py:869] failed (exitcode: {code}) local_rank: {failed[0]} "
    text += f"(pid: {100 + failed[0]}) of binary: python\n"
    text += raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
    text += "=" * 60 + "\ntrain.py FAILED\n"
    for local in failed:
        text += f"[0]:\n  time      : 2025-03-14_09:03:18\n  host      : {host}.example.org\n"
        text += f"  rank      : {first + local} (local_rank: {local})\n"
        text += f"  exitcode  : {code} (pid: {100 + local})\n  traceback : {traceback}\n"
    return text + "=" * 60 + "\n"


def nccl(host, local, text):
    return f"{host}:{100 + local}:{200 + local} [{local}] {text}\n"


class DiagnoseTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.count = itertools.count()

    def run_cli(self, *words, data=b""):
        command = [PARORCH, "diagnose", *words]
        return subprocess.run(command, input=data, capture_output=True, cwd=self.folder)

    def diagnose(self, log, *words):
        """`log` is standard input, or the files of a folder."""
        if isinstance(log, dict):
            folder = self.folder / f"job-{chr(97 + next(self.count) % 26)}" / self.id()
            for name, text in log.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text)
            words, log = [folder], ""
        done = self.run_cli("--json", *words, data=log.encode() if isinstance(log, str) else log)
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(done.stdout)

    def check(self, log, status, rank=None, host=..., hint=""):
        found = self.diagnose(log)
        failure = found["failure"] or {}
        self.assertEqual((found["status"], failure.get("rank")), (status, rank), found)
        if host is not ...:
            self.assertEqual(failure["host"], host, found)
        if status != "ok":
            self.assertRegex(failure["hint"], "(?i)" + (hint or "."))
            self.assertTrue(failure["evidence"])
        return found

    def check_expected(self, log, expected, words):
        hint = "|".join(map(re.escape, words))
        return self.check(log, expected["status"], expected["culprit_rank"], hint=hint)

    def test_a_log_without_an_end_says_so_in_json(self):
        self.assertIn("squeue", " ".join(self.check(steps(0, 9), "ok")["notes"]))

    def test_a_rank_that_a_barrier_names_is_blamed_in_a_job_of_two(self):
        error = "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 600000 ms"
        self.check(prefixed("[rank1]: ", steps(0, 2)) + raised(error, 0), "timeout", 1)

    def test_an_exception_is_placed_in_the_users_own_code(self):
        frames = ("train.py", "model.py", "/env/lib/python3.12/site-packages/torch/nn/x.py")
        text = "Traceback (most recent call last):\n"
        text += "".join(f'  File "{name}", line 7, in f\n    g()\n' for name in frames)
        found = self.check(
            prefixed("[rank1]: ", text + "IndexError: 9\n") + raised(LOST, 0), "crash", 1
        )
        self.assertIn(
            'rank 1: raised in File "model.py", line 7, in f', found["failure"]["evidence"]
        )

    def test_a_negative_rank_in_a_message_names_nobody(self):
        error = "RuntimeError: Detected mismatch between collectives on ranks. Rank {} is running "
        error += "collective: A, but Rank -1 is running collective: B"
        self.check(raised(error.format(0), 0) + raised(error.format(1), 1), "crash")

    def test_an_exit_without_a_traceback_says_where_to_look(self):
        log = steps(0, 2) + "no data\n" + raised(LOST, 0) + torchrun([1], size=2)
        self.check(log, "crash", 1, hint="sys.exit")

    def test_logs_as_people_save_them(self):
        self.assertGreaterEqual(len(LOGS), 6)
        forms = {
            "plain": str.encode,
            "crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
            "utf-16": lambda text: text.encode("utf-16"),
            "gzip": lambda text: gzip.compress(text.encode()),
            "colours": lambda text: prefixed("\x1b[0;32m", text).encode(),
            "kubectl": lambda text: prefixed("2025-03-14T09:26:53.589793868Z ", text).encode(),
            "ts": lambda text: prefixed("Mar  4 09:26:53 ", text).encode(),
            "no last newline": lambda text: text.rstrip().encode(),
        }
        for path in LOGS:
            expected = json.loads(path.with_suffix(".expect.json").read_text())
            text = path.read_text()
            with self.subTest(path.name):
                plain = self.check_expected(text, expected, expected["hint_should_mention"])
                for name, form in forms.items():
                    self.assertEqual(self.diagnose(form(text)), plain, name)

    def test_evidence_has_its_line_numbers_and_the_host_is_named(self):
        hosts = {}
        for path in LOGS:
            failure = self.diagnose("", path)["failure"]
            if failure is None:
                continue
            hosts[path.stem] = failure["host"]
            lines = path.read_text().split("\n")
            cited = [re.search(r"\.log:(\d+): (.*)", line) for line in failure["evidence"]]
            self.assertTrue(cited[0])
            for match in filter(None, cited):
                self.assertIn(match[2][-30:].rstrip("."), lines[int(match[1]) - 1])
        self.assertEqual(hosts["deepspeed-pdsh-host-oom-kill"], "node-b")
        self.assertEqual(hosts["srun-torchrun-tee-stale-triton-cache"], "node-b")
        self.assertEqual(hosts["torchrun-nccl-oom-summary-names-victim"], "node-a")
        self.assertIsNone(hosts["srun-label-preempted-requeued"])

    def test_the_replayed_cases_as_srun_would_log_them(self):
        # Only parorch's own deadline ends these, and it leaves no line.
        silent = {"p2p-acs-silent-hang", "rank-exits-0-early"}
        for path in sorted(CASES.glob("*.json")):
            case = json.loads(path.read_text())
            if case["name"] in silent:
                continue
            files = {}
            log = "".join(f"{task}: starting\n" for task in range(len(case["ranks"])))
            for task, rank in sorted(enumerate(case["ranks"]), key=lambda at: at[1]["after_s"]):
                text = rank.get("stdout", "") + rank.get("stderr", "")
                text = "".join(line + "\n" for line in text.split("\n"))
                verb, _, argument = rank["end"].partition(" ")
                end = f"Exited with exit code {argument}"
                if verb == "signal":
                    end = signal.strsignal(signal.Signals["SIG" + argument])
                end = f"srun: error: n1: task {task}: {end}\n"
                end = "" if verb == "hang" or rank["end"] == "exit 0" else end
                log += "".join(f"{task}: {line}\n" for line in text.split("\n")) + end
                files[f"job-7-{task}.out"] = "starting\n" + text
                files["slurm-7.out"] = files.get("slurm-7.out", "") + end
            for form in (log, files):
                with self.subTest(case["name"], files=form is files):
                    self.check_expected(form, case["expect"], case.get("hint_should_mention", []))

    def test_a_file_for_each_rank(self):
        texts = [steps(0, 3) + raised(LOST), raised(LOST), raised(OOM.format(0)), ""]
        for name in ("rank{}.log", "rank_{}/stderr", "7_{}_log.err", "worker-{}.txt"):
            files = {name.format(rank): text for rank, text in enumerate(texts)}
            files["train.py"] = 'raise ValueError("CUDA out of memory")\n'
            with self.subTest(name):
                self.check(files, "OOM", 2)
        files = {f"none_x/attempt_1/{rank}/stderr.log": text for rank, text in enumerate(texts)}
        self.check(files | {"none_x/attempt_0/1/stderr.log": raised(OOM.format(0))}, "OOM", 2)
        # Timestamps order what different files say.
        at = "2025-03-14 09:{}:00,000 saving\n".format
        files = {
            "rank0.log": at(30) + raised("KeyError: 1"),
            "rank1.log": at(10) + raised("OSError"),
        }
        self.check(files, "crash", 1)
        self.check({"job.out": steps(0, 9), "job.err": raised("KeyError: 1", rank=3)}, "crash", 3)

    def test_torchrun_without_prefixes(self):
        self.check(raised("KeyError: 1") + torchrun([2]), "crash", 2, "n1")
        victim_first = raised(LOST) + raised("KeyError: 1") + torchrun([0, 2])
        self.assertIn("KeyError", self.check(victim_first, "crash")["error"])
        self.check(raised(LOST) + raised(OOM.format(2)) + torchrun([0, 2]), "OOM", 2, "n1")
        self.check(raised("ModuleNotFoundError: apex") * 4 + torchrun([0, 1, 2, 3]), "crash")
        waiters = "".join(watchdog(rank, prefix=False) for rank in (0, 1, 3))
        self.check(waiters + torchrun([0, 1, 3], -6), "timeout", 2, "n1")
        waited = raised("RuntimeError: Timed out waiting 1800000ms for recv operation to complete")
        self.check(waited * 3 + torchrun([1, 2, 3]), "timeout", 0)
        self.check(waited, "timeout")

    def test_torchrun_on_several_nodes(self):
        first = raised(LOST, rank=1) + torchrun([1])
        self.check(first + torchrun([2], -11, 4, host="n2"), "crash", 6, "n2", "core dumps")
        self.check(first + torchrun([2], -9, 4, host="n2"), "crash", 6, "n2", "does not say")
        killer = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step\n"
        self.check(first + torchrun([2], -9, 4, host="n2") + killer, "OOM", 6, "n2", "--mem")
        warning = nccl("n2", 3, "include/alloc.h:179 NCCL WARN Cuda failure 2 'out of memory'")
        self.check(warning + first + torchrun([0], 1, 4, host="n2"), "OOM", 7, "n2")
        self.check(warning + raised(LOST, rank=9), "OOM", None, "n2")

    def test_lines_behind_a_bar_or_an_unknown_prefix(self):
        bar = "Steps:   0%|    | 1/500 [12:44<14459:40:43, 104.11s/it, loss=0.36]"
        warning = nccl("n1", 2, "include/alloc.h:179 NCCL WARN Cuda failure 2 'out of memory'")
        self.check(bar + warning + raised(LOST, 0) + torchrun([0]), "OOM", 2, "n1")
        self.check(
            prefixed("<worker> [80746] ", raised(LOST, 0) + raised("OSError", 5)), "crash", 5
        )

    def test_torchrun_that_shows_only_rank_0(self):
        recorded = prefixed("  ", raised(OOM.format(3))).lstrip()
        shown = prefixed("[rank0]:", steps(0, 3) + raised(LOST, rank=0))
        self.check(shown + torchrun([3], traceback=recorded), "OOM", 3, "n1")
        self.check("[rank0]:" + watchdog(0) + torchrun([1, 0, 2, 3], -6), "timeout")

    def test_deepspeed_mpirun_and_spawn(self):
        launch = "{0}: [2025-03-14 09:02:14,201] [INFO] [launch.py:152:main] {1}\n".format
        start = "".join(
            launch(f"n{node}", f"nnodes=2, num_local_procs=2, node_rank={node}") for node in (0, 1)
        )
        end = launch("n1", "['python', '--local_rank=1'] exits with return code = {}").format
        self.check(start + end(-9), "crash", None, "n1", "host memory")
        self.check(start + prefixed("n1: ", raised(OOM.format(1))) + end(1), "OOM", 3, "n1")
        self.check(start + prefixed("n1: ", raised("KeyError: 1", 2)) + end(1), "crash", 2, "n1")
        tagged = prefixed("[1,0]<stderr>:", raised(LOST)) + "[1,5]<stderr>:CUDA out of memory\n"
        self.check(tagged, "OOM", 5)
        noticed = "mpirun noticed that process rank 2 with PID 0 on node n3 exited on signal 11\n"
        self.check(raised(LOST) + noticed, "crash", 2, "n3")
        spawned = raised("torch.multiprocessing.spawn.ProcessRaisedException: ")
        spawned += "\n-- Process 1 terminated with the following error:\n" + raised("KeyError: 1")
        self.assertIn("KeyError", self.check(spawned, "crash", 1)["error"])

    def test_ray(self):
        table = "".join(
            f"(TorchTrainer pid=9) - (ip=192.0.2.{rank // 2}, pid={50 + rank % 2}) "
            f"world_rank={rank}, local_rank={rank % 2}, node_rank={rank // 2}\n"
            for rank in range(4)
        )
        worker = "\x1b[36m(RayTrainWorker pid={}, ip=192.0.2.{})\x1b[0m ".format
        victim = prefixed(worker(50, 0), raised(LOST))
        self.check(table + victim + prefixed(worker(51, 1), raised(OOM.format(0))), "OOM", 3)
        task = "ray.exceptions.RayTaskError(KeyError): ray::Worker.run() (pid=50, ip=192.0.2.1, a)"
        task = raised(task) + '  File "train.py", line 3, in f\nKeyError: 1\n'
        self.check(table + victim + task, "crash", 2, "192.0.2.1")
        died = "(raylet) A worker died or was killed while executing a task. Worker IP address: "
        died += "192.0.2.1 Worker port: 1 Worker PID: 51 Worker exit type: SYSTEM_ERROR\n"
        self.check(table + victim + died, "crash", 3, hint="host memory")
        self.check(died, "crash", None, "192.0.2.1")
        killed = raised(
            "ray.exceptions.OutOfMemoryError: Task was killed due to the node running "
            "low on memory.\nMemory on the node (IP: 192.0.2.1, ID: a) where the task "
            "(pid=50, memory used=1GB) ran exceeds the memory usage threshold of 0.95"
        )
        self.check(table + victim + killed, "OOM", 2, hint="host memory")
        waiters = "".join(worker(50 + rank % 2, rank // 2) + watchdog(rank) for rank in range(3))
        self.check(table + waiters, "timeout", 3, "192.0.2.1")
        self.check(table + waiters.rstrip() + " [repeated 2x across cluster]\n", "timeout")

    def test_timeouts(self):
        size = "world size 4\n"
        self.check(size + watchdog(0) + watchdog(1) + watchdog(2), "timeout", 3, hint="stuck")
        self.check(size + watchdog(0) + watchdog(1), "timeout")
        self.check(watchdog(1), "timeout")
        odd = watchdog(0) + watchdog(1, "BROADCAST") + watchdog(2) + watchdog(3)
        self.check(odd, "timeout", 1, hint="same collective")
        huge = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."
        late = "".join(watchdog(rank) + raised(huge, rank) for rank in (1, 2, 3))
        self.check(size + late + torchrun([1, 2, 3]), "timeout", 0)

    def test_the_far_end_of_a_link(self):
        start = "".join(
            nccl(f"n{rank}", 0, f"NCCL INFO Bootstrap : Using eth0:192.0.2.{rank}<0>")
            + nccl(f"n{rank}", 0, f"NCCL INFO comm 0x1 rank {rank} nranks 3 cudaDev 0")
            for rank in range(3)
        )
        retries = (
            "net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer 192.0.2.2<4> with status=12"
        )
        self.check(start + nccl("n0", 0, retries), "NCCL-crash", 2, "n2", "ibstat")
        port = nccl("n1", 0, "net_ib.cc:1 NCCL WARN NET/IB : mlx5_0:1 Got async event : port error")
        self.check(start + nccl("n0", 0, retries) + port, "NCCL-crash", 1, "n1", "cable")
        self.check(start + port + steps(0, 3), "ok")

    def test_the_scheduler_is_the_cause_only_if_it_came_first(self):
        limit = NOTICE.format("DUE TO TIME LIMIT ")
        self.check(steps(0, 9) + limit + steps(9, 30) + raised(LOST, 1), "timeout", hint="--time")
        self.check(steps(0, 9) + raised(OOM.format(1), 1) + limit, "OOM", 1)
        self.check(raised("KeyError: 1", 2) + NOTICE.format(""), "crash", 2)
        self.check(steps(0, 9) + NOTICE.format(""), "crash", hint="scancel")
        waiters = watchdog(0) + watchdog(2) + watchdog(3)
        self.check(waiters + NOTICE.format("") + raised(LOST, 1), "timeout", 1)
        lost = raised(LOST, 1) + "srun: error: Node failure on n7\n"
        self.check(
            lost + NOTICE.format("DUE TO NODE FAILURE, SEE "), "crash", None, "n7", "exclude"
        )

    def test_what_the_job_went_on_from_is_not_blamed(self):
        handled = raised("ModuleNotFoundError: No module named 'apex'") + raised(OOM.format(0))
        self.check(handled + steps(0, 5), "ok")
        bars = "".join(f"\r {i}%|#  | {i}/100 [00:03<01:10]\n" for i in range(5))
        self.check(handled + bars, "ok")
        self.check(handled + steps(0, 5) + watchdog(0) + watchdog(2) + watchdog(3), "timeout", 1)
        self.check(handled + steps(0, 5) + torchrun([3], -11), "crash", 3, hint="core dumps")
        self.check({"job.out": "Training completed\n", "job.err": handled + "fine\n" * 20}, "ok")
        self.check("100: loss nan\n200: loss 2.5\n", "ok")
        self.check(
            steps(0, 5) + "Training completed\n" + raised("OSError: no such folder"), "crash"
        )
        # Another rank's buffer is flushed after the error.
        self.check(raised("KeyError: 1", 1) + steps(0, 60), "crash", 1)
        self.check(raised("KeyError: 1") + steps(0, 60) + torchrun([1]), "crash", 1)

    def test_a_script_that_echoes_its_end_hides_no_failure(self):
        echo = "Training finished\n"
        self.check(steps(0, 5) + raised("KeyError: 1") + echo, "crash")
        failed = watchdog(0) + watchdog(1) + watchdog(3) + torchrun([0, 1, 3], -6)
        self.check(steps(0, 5) + failed + echo, "timeout", 2)
        self.check({"job.out": steps(0, 5) + echo, "job.err": failed}, "timeout", 2)
        self.check(steps(0, 5) + echo + "Exception in thread Thread-3:\n" + raised(LOST), "ok")

    def test_only_the_last_run_of_a_requeued_job_is_judged(self):
        first = BANNER + steps(0, 5) + NOTICE.format("DUE TO PREEMPTION ") + raised(LOST, 1)
        self.check(first + BANNER + steps(5, 9), "ok")
        self.check(first + BANNER + steps(5, 9) + raised(OOM.format(2), 2), "OOM", 2)
        self.assertIn(
            b"ran again", self.run_cli(data=(first + BANNER + steps(5, 9)).encode()).stdout
        )

    def test_the_message_of_sys_exit_is_quoted_though_it_names_no_rank(self):
        log = steps(0, 5) + "the batch must divide by 3\n" + torchrun([1])
        self.check(log, "crash", 1, hint="sys.exit")
        for form in (log, prefixed("0: ", log)):
            text = self.run_cli(data=form.encode()).stdout.decode()
            self.assertRegex(text, "with no rank: .*:6: the batch must divide by 3")
        named = raised("KeyError: 1", 1) + "other words\n" + torchrun([1])
        self.assertNotIn(b"other words", self.run_cli(data=named.encode()).stdout)

    def test_it_says_what_the_log_does_not(self):
        def text(log):
            return " ".join(self.run_cli(data=log.encode()).stdout.decode().split())

        self.assertIn("does not say that the job finished", text(steps(0, 5)))
        self.assertNotIn("does not say", text(steps(0, 5) + "Training completed\n"))
        self.assertIn("does not single out a rank", text(raised("KeyError: 1")))
        self.assertIn("rank 3; the log does not name its host", text(raised("KeyError: 1", 3)))
        self.assertNotIn("\x1b", text(raised("KeyError: \x1b]0;title\x07", 3)))
        self.check(steps(0, 5) + "job.sh: line 9: 4100 Killed   python train.py\n", "crash")

    def test_what_cannot_be_read_is_refused_with_the_cause(self):
        (self.folder / "empty").mkdir()
        (self.folder / "empty.out").touch()
        (self.folder / "log.zst").write_bytes(b"\x28\xb5\x2f\xfd" + bytes(range(256)))
        (self.folder / "cut.gz").write_bytes(gzip.compress(steps(0, 999).encode())[:99])
        refusals = {"gone.out": "No such file", "empty": "holds no", "empty.out": "is empty"}
        refusals |= {"log.zst": "unpack", "cut.gz": "unexpected end"}
        for name, words in refusals.items():
            done = self.run_cli(name)
            self.assertEqual(done.returncode, 2, name)
            self.assertIn(words, done.stderr.decode())


if __name__ == "__main__":
    unittest.main()
