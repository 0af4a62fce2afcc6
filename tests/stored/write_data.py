#!/usr/bin/env python3
"""Writes what is in tests/data/stored-1c44c11, but for its inputs: write_data.py PARORCH FOLDER"""

import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workspace import FINETUNES, STOPPED_AT, Workspace


def kill_a_sweep(work):
    """In its third config, which waits while there is a file `hold`."""
    (work.folder / "hold").touch()
    words = [work.parorch, "sweep", "inputs/half-finished.json", "--out", "half-finished"]
    with subprocess.Popen(words, cwd=work.folder, env=work.env) as sweep:
        while not (work.folder / "held").exists():
            assert sweep.poll() is None
            time.sleep(0.1)
        sweep.kill()


def stop_a_finetune(work, name):
    """Gives the figures of the same run left alone."""
    layout = FINETUNES[name][1]
    fault = f"--checkpoint-every {STOPPED_AT} --fault kill@0:{STOPPED_AT}"
    work.finetune(name, f"{layout} --out finetunes/{name} {fault}", exit_code=1)
    whole = work.finetune(name, f"{layout} --out whole/{name}")
    return {key: whole[key] for key in ("id", "loss", "grad_norm")} | {
        "held_out": whole["finetune"]["held_out"]
    }


def rename_host(file):
    host = re.compile(rf"\b{re.escape(socket.gethostname())}\b")
    file.write_text(host.sub("node1", file.read_text()))
    file.rename(file.with_name(host.sub("node1", file.name)))


def write(work, target):
    work.run("sweep inputs/results.json --out results")
    (work.folder / "results/report.html").unlink()
    kill_a_sweep(work)
    work.run("probe --backend cpu --seconds 3 --output hardware.json --out probe")
    expected = {
        "ids": work.ids(),
        "jobs": work.jobs(),
        "predicted_ms": work.predicted_ms(),
        "finetunes": {name: stop_a_finetune(work, name) for name in FINETUNES},
    }
    for name in ("results", "half-finished", "finetunes"):
        shutil.copytree(work.folder / name, target / name)
        for file in list((target / name).rglob("*")):
            if file.is_file() and file.suffix != ".safetensors":
                rename_host(file)
    shutil.copy(work.folder / "hardware.json", target)
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(Workspace(sys.argv[1], folder), Path(sys.argv[2]))
