"""What parorch runs inside an unchanged Python program. It needs only the standard library.

Every Python process of the job loads it, launchers and data loaders too, so it imports nothing of
PyTorch, and connects to parorch only when it has something to say.
"""

from __future__ import annotations

import os
import sys

from .imports import after_import
from .link import Link
from .settings import Settings

# Marks the children of a rank, which inherit its RANK.
SEATED = "PARORCH_SEATED"


def install() -> None:
    settings = Settings(os.environ["PARORCH_HOOK"])
    link = Link()
    projection = None
    if settings.projection:
        from .projection import Projection

        projection = Projection(settings.projection, link)
    elif {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys() and SEATED not in os.environ:
        os.environ[SEATED] = "1"
        if settings.own_launcher:
            from .supervisor import supervise

            supervise()
        # The second is DeepSpeed's name.
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", "1")))
        if 0 < settings.shared_gpus < local_ranks:
            share_gpus(settings.shared_gpus, local_ranks)

    def measure(_: object) -> None:
        from .steps import StepTimer

        StepTimer(settings, link, projection).install()

    if settings.measure:
        after_import("torch", measure)


def share_gpus(gpus: int, local_ranks: int) -> None:
    """Programs take LOCAL_RANK for their device, and NCCL lets only other hosts share one."""
    os.environ["NCCL_HOSTID"] = f"parorch-rank-{os.environ['RANK']}"
    os.environ["NCCL_IB_DISABLE"] = "1"
    if local_ranks == int(os.environ["WORLD_SIZE"]):
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    local_rank = os.environ["LOCAL_RANK"]
    device = os.environ["LOCAL_RANK"] = str(int(local_rank) % gpus)
    # DeepSpeed's launcher passes it as a flag too, and its engine compares the two.
    flag = f"--local_rank={local_rank}"
    sys.argv[:] = [f"--local_rank={device}" if word == flag else word for word in sys.argv]
