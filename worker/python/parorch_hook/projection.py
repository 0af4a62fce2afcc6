"""Makes a program run as one rank of many that are not there.

The stand-in library answers its calls of NCCL. This answers all else that would wait for a peer:
the launcher's rendezvous, the store, and Gloo.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .imports import after_import
from .link import Link
from .settings import ProjectionSettings

if TYPE_CHECKING:
    from .messages import Messages


class Projection:
    def __init__(self, settings: ProjectionSettings, link: Link) -> None:
        self.settings = settings
        self.link = link
        self.on_communicators: Callable[[int], None] = lambda _: None  # As their number grows.
        self._messages: Messages | None = None
        self._modelled_ms = [0.0]  # Up to the end of each step.
        # It is preloaded too, but a script may have set LD_PRELOAD anew.
        self._standin = ctypes.CDLL(settings.standin, ctypes.RTLD_GLOBAL)
        self._standin.parorch_standin_modelled_ms.restype = ctypes.c_double
        self._take_seat()
        after_import("torch.distributed.launcher.api", self._replace_torchrun)
        after_import("torch.distributed.distributed_c10d", self._replace_peers)

    def announce_group(self, ranks: Sequence[int]) -> None:
        """Tells the stand-in the ranks of the communicator that is about to be made."""
        self._standin.parorch_standin_next_group((ctypes.c_int * len(ranks))(*ranks), len(ranks))
        self.on_communicators(self.communicators() + (len(ranks) > 1))

    def communicators(self) -> int:
        return int(self._standin.parorch_standin_communicators())

    def end_step(self, step: int, is_last: bool) -> None:
        if self.settings.ranks > 1 and self.communicators() == 0:
            self.link.refuse(
                f"the program made a step without NCCL, so it is not one of {self.settings.ranks} "
                "ranks",
                'a projected program must call init_process_group("nccl") and train through it',
            )
        self._modelled_ms.append(self._standin.parorch_standin_modelled_ms())
        if self._messages:
            self._messages.end_step(save=step == 0 or is_last)

    def figures(self, step: int) -> dict[str, Any]:
        """Of a step that the device has finished."""
        figures = {
            "communicators": self.communicators(),
            "communication_ms": self._modelled_ms[step + 1] - self._modelled_ms[step],
        }
        return {"projection": {**figures, **(self._messages.figures() if self._messages else {})}}

    def _take_seat(self) -> None:
        """A launcher that starts a process for each local rank sets these anew."""
        settings = self.settings
        if os.environ.get("LOCAL_RANK", "0") != "0":
            os._exit(0)
        self._check_size(int(os.environ.get("WORLD_SIZE", settings.ranks)))
        os.environ.update(
            RANK=str(settings.rank),
            WORLD_SIZE=str(settings.ranks),
            LOCAL_RANK="0",
            LOCAL_WORLD_SIZE=str(settings.node_size),
            LOCAL_SIZE=str(settings.node_size),
            CUDA_VISIBLE_DEVICES=settings.gpu,
        )

    def _check_size(self, launched: int) -> None:
        if launched != self.settings.ranks and not self.settings.ranks_given:
            self.link.refuse(
                f"the launcher asks for {launched} ranks, and ranks was not given",
                f"a projection takes the job's size from it: pass --ranks {launched}",
            )

    def _replace_torchrun(self, api: Any) -> None:
        def launch_agent(config: Any, entrypoint: Any, args: list[Any], **_: Any) -> dict[int, Any]:
            self._check_size(config.max_nodes * config.nproc_per_node)
            self._take_seat()
            words = [word.replace("${local_rank}", "0") for word in args]
            if callable(entrypoint):
                return {self.settings.rank: entrypoint(*words)}
            os.execvp(entrypoint, [entrypoint, *words])

        api.launch_agent = launch_agent

    def _replace_peers(self, c10d: Any) -> None:
        from .groups import replace_groups
        from .messages import Messages

        self._standin.parorch_standin_leave_integers()
        replace_groups(c10d, self)
        self._messages = Messages(c10d, self.settings, self.link)
