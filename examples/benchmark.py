"""What the examples share: parorch's keys, the device, the data and the timed loop."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from parorch_report import Reporter

# Takes microbatches of seq + 1 ids, and gives their mean loss and the gradient's norm, if known.
TrainStep = Callable[[list[torch.Tensor]], tuple[torch.Tensor, Any]]

# Keys that only the built-in worker acts on.
BUILT_IN_ONLY = {
    "fault": None,
    "virtual_stages": 1,
    "cp": 1,
    "shard_ranks": None,
    "recompute_layers": None,
    "pipeline_schedule": "1f1b",
}


class Benchmark:
    """One rank of a run. `config` has parorch's resolved keys and `model` the model's shape."""

    def __init__(self, engine: str, version: str, offloads: Iterable[str] = ("none",)) -> None:
        self.reporter = Reporter()
        job = self.reporter.job()
        if job is None:
            raise SystemExit("start this with: parorch exec --ranks 2 --model tiny -- python ...")
        self.engine = engine
        self.config = SimpleNamespace(**job["config"])
        self.model = SimpleNamespace(**job["model"])
        self.dp = self.config.ranks // (self.config.tp * self.config.pp)
        self.microbatches = self.config.global_batch // self.dp // self.config.micro_batch
        self.dtype = torch.bfloat16 if self.config.dtype == "bf16" else torch.float32
        self.device = torch.device("cpu")
        self.reporter.report(
            engine=engine,
            global_batch=self.config.global_batch,
            seq_len=self.config.seq,
        )
        self._notes: list[str] = []
        self.note(f"ran {engine} {version}, with torch {torch.__version__}")
        for key, value in BUILT_IN_ONLY.items():
            self.require(key, [value])
        self.require("offload", [*offloads])
        self.require("recompute", ["none", "full"])

    def note(self, sentence: str) -> None:
        """Adds to the record's notes."""
        self._notes.append(sentence)
        self.reporter.report(notes=self._notes)

    def require(self, key: str, allowed: list[object]) -> None:
        """Refuses a setting that this stack would otherwise ignore."""
        if (value := getattr(self.config, key)) not in allowed:
            self.reporter.refuse(f"the {self.engine} example does not run {key} {value}")

    def connect(self) -> None:
        """Takes this rank's device and joins the others."""
        self.reporter.progress("connect")
        if self.config.backend == "cuda":
            # With fewer GPUs than ranks, parorch has set NCCL up to let them share.
            index = int(os.environ["LOCAL_RANK"]) % max(torch.cuda.device_count(), 1)
            self.device = torch.device("cuda", index)
            torch.cuda.set_device(self.device)
            if limit := self.config.memory_limit:
                total = torch.cuda.get_device_properties(index).total_memory
                torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total))
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        torch.manual_seed(self.config.seed)
        self.reporter.progress("build")

    def adamw(self, matrices: Iterable[Any], others: Iterable[Any]) -> dict[str, Any]:
        """The arguments of torch.optim.AdamW, with decay on matrices only."""
        groups = [
            {"params": list(matrices), "weight_decay": self.config.weight_decay},
            {"params": list(others), "weight_decay": 0.0},
        ]
        return {"params": groups, "lr": self.config.lr, "fused": self.device.type == "cuda"}

    def run(self, train_step: TrainStep, dp_rank: int, has_loss: bool = True) -> None:
        """Times and reports every step. In a pipeline only the last stage has a loss."""
        ids = self._token_ids()
        for step in range(self.config.warmup + self.config.steps):
            self.reporter.progress("train", step)
            batch = self._samples(ids, step, dp_rank)
            self._synchronize()
            start = time.perf_counter()
            loss, grad_norm = train_step(list(batch.split(self.config.micro_batch)))
            self._synchronize()
            ms = (time.perf_counter() - start) * 1e3
            # Outside the timing: the mean over the ranks that have a loss.
            total = torch.tensor([float(loss) * has_loss, has_loss], device=self.device)
            dist.all_reduce(total)
            norm = None if grad_norm is None else float(grad_norm)
            self.reporter.step(step, ms, float(total[0] / total[1]), norm)
        if self.device.type == "cuda":
            self.reporter.report(peak_bytes=torch.cuda.max_memory_allocated())
        dist.destroy_process_group()

    def _token_ids(self) -> Any:
        if (path := self.config.tokens) is None:
            return None
        if path.endswith(".npy"):
            return np.load(path, mmap_mode="r").reshape(-1)
        return np.memmap(path, dtype="<u2", mode="r")

    def _samples(self, ids: Any, step: int, dp_rank: int) -> torch.Tensor:
        """This replica's share of the step, [samples, seq + 1]."""
        seq, share = self.config.seq, self.config.global_batch // self.dp
        first = step * self.config.global_batch + dp_rank * share
        if ids is None:
            random = np.random.default_rng([self.config.seed, first])
            rows = random.integers(self.model.vocab, size=(share, seq + 1))
        else:
            samples = np.arange(first, first + share) % ((len(ids) - 1) // seq)
            rows = ids[samples[:, None] * seq + np.arange(seq + 1)]
        return torch.from_numpy(np.array(rows, dtype=np.int64)).to(self.device)

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
