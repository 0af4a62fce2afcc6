"""Rank 1 fails as the argument says, and the others wait for it."""

import os
import signal
import sys
import time

print(f"this is rank {os.environ['RANK']}", flush=True)
time.sleep(1)
if os.environ["RANK"] == "1":
    if sys.argv[1] == "raise":
        raise KeyError("no such layer")
    if sys.argv[1] == "oom":
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    os.kill(os.getpid(), getattr(signal, sys.argv[1]))
time.sleep(600)
