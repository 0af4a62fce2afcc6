#!/usr/bin/env python3
"""Time and peak memory of `parorch diagnose` on 1 GB logs of 1,024 ranks.

The goal is under 30 s and 200 MB for each. Exits with 1 if it is missed, or the verdict is wrong.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

RANKS = 1024
CULPRIT = 777
MOST_S = 30
MOST_MB = 200


def prefix(rank: int) -> str:
    return f"{rank // 8:3}: [default{rank % 8}]:"


def steps(rank: int, step: int) -> str:
    return f"{prefix(rank)}step {step} | loss 2.4107 | grad_norm 1.03 | lr 3e-4 | tokens/s 41240\n"


def short_lines(rank: int, step: int) -> str:
    return f"{rank:4}: step {step} loss 2.41\n"


def nccl_info(rank: int, step: int) -> str:
    return (
        f"n{rank // 8}:{100 + rank % 8}:900 [{rank % 8}] NCCL INFO AllReduce: opCount {step:x} "
        f"sendbuff 0x7f5dd32b2100 count 9984512 datatype 7 comm 0x55bef0201370 [nranks={RANKS}]\n"
    )


def handled_errors(rank: int, step: int) -> str:
    return steps(rank, step) + (
        f"{prefix(rank)}Traceback (most recent call last):\n"
        f'{prefix(rank)}  File "data.py", line 9, in load\n'
        f"{prefix(rank)}OSError: [Errno 116] Stale file handle\n"
    )


def only_errors(rank: int, step: int) -> str:
    return (
        f"[rank{rank}]:[E314 09:26:53.5 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={step}, OpType=ALLREDUCE, NumelIn=8, "
        "Timeout(ms)=600000) ran for 600018 milliseconds before timing out.\n"
        f"n{rank // 8}:{100 + rank % 8}:900 [{rank % 8}] misc/socket.cc:50 NCCL WARN "
        "socketProgress: Connection closed by remote peer n1<4>\n"
    )


def write_log(path: Path, line: Callable[[int, int], str], size_bytes: int) -> None:
    with path.open("w") as file:
        step = 0
        while file.tell() < size_bytes:
            file.write("".join(line(rank, step) for rank in range(RANKS)))
            step += 1
        file.write(f"step {step} loss 2.4\n")
        for rank in range(RANKS):
            error = "CUDA out of memory" if rank == CULPRIT else "Connection closed by peer"
            file.write(f"[rank{rank}]: Traceback (most recent call last):\n")
            file.write(f"[rank{rank}]: RuntimeError: {error}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parorch", default="build/bin/parorch")
    parser.add_argument("--gb", type=float, default=1)
    arguments = parser.parse_args()
    met = True
    for line in (steps, short_lines, nccl_info, handled_errors, only_errors):
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "slurm-1.out")
            write_log(log, line, int(arguments.gb * 1e9))
            began = time.monotonic()
            with Path(folder, "verdict").open("w+") as verdict:
                command = [arguments.parorch, "diagnose", "--json", str(log)]
                child = subprocess.Popen(command, stdout=verdict, stderr=subprocess.DEVNULL)
                usage = os.wait4(child.pid, 0)[2]
                seconds = time.monotonic() - began
                verdict.seek(0)
                found = json.load(verdict)
        right = found["status"] == "OOM" and found["failure"]["rank"] == CULPRIT
        megabytes = usage.ru_maxrss / 1e3
        print(
            f"{line.__name__:15} {seconds:5.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU) "
            f"{megabytes:4.0f} MB  {'right' if right else found['error']}"
        )
        met = met and right and seconds < MOST_S and megabytes < MOST_MB
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
