"""What the orchestrator asks of the hook; orchestrator/run/hook.cpp writes it."""

from __future__ import annotations

import json
from typing import Any


class ProjectionSettings:
    def __init__(self, given: dict[str, Any]) -> None:
        self.rank: int = given["rank"]
        self.ranks: int = given["ranks"]
        self.ranks_given: bool = given["ranks_given"]
        self.node_size: int = given["node_size"]
        self.pp: int = given["pp"]
        self.gpu: str = given["gpu"]  # For CUDA_VISIBLE_DEVICES.
        self.standin: str = given["standin"]  # The library's path.
        self.folder: str = given["folder"]  # Shared by the runs of the stages.


class Settings:
    def __init__(self, text: str) -> None:
        given = json.loads(text)
        self.own_launcher: bool = given["own_launcher"]
        self.shared_gpus: int = given["shared_gpus"]  # A node's; 0 if ranks may not share them.
        self.measure: bool = given["measure"]
        self.report_steps: bool = given["report_steps"]  # Not where step_pattern reads them.
        self.warmup: int = given["warmup"]
        self.last_step: int | None = given["last_step"]
        # In a step, if the program is told only their size.
        self.microbatches: int | None = given["microbatches"]
        self.must_accumulate: bool = given["must_accumulate"]
        self.memory_limit_bytes: int = given["memory_limit_bytes"]
        self.library_bytes: int = given["library_bytes"]
        self.communicator_bytes: int = given["communicator_bytes"]
        self.projection = ProjectionSettings(given["projection"]) if "projection" in given else None
