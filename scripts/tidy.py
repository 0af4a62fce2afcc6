"""Runs clang-tidy on sources: tidy.py BUILD_DIR FILE...

Nearly all of clang-tidy's time goes to the libraries' headers, so the sources of a target are
checked as one unit. Where their private names collide, the unit is split until they no longer do.
Sources that the build leaves out, such as the CUDA worker's without CUDA, are passed over.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMPILE_ERROR = re.compile(r"^(.+?):\d+:\d+: error: .*\[clang-diagnostic-error", re.MULTILINE)
UNITY_PART = re.compile(r'^#include "(.+)"', re.MULTILINE)
# It includes cuDNN's frontend, whose headers alone take clang-tidy three minutes.
LEFT_OUT = {ROOT / "worker/cuda/cudnn/frontend.cpp"}
Flags = tuple[str, ...]


def units(build: Path, wanted: set[Path]) -> dict[tuple[str, Flags], list[Path]]:
    """The wanted sources, by their target and its compiler flags."""
    found = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        parts = UNITY_PART.findall(unit.read_text()) if unit.parent.name == "Unity" else [unit]
        for source in sorted(({Path(part).resolve() for part in parts} & wanted) - LEFT_OUT):
            words = shlex.split(entry["command"])
            output = words.index("-o")
            flags = tuple(word for word in words[1:output] if not word.startswith(("-W", "-f")))
            found[words[output + 1].split(".dir/")[0], flags].append(source)
    return found


def tidy(sources: list[Path], flags: Flags) -> str:
    """What clang-tidy finds; empty if nothing."""
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{source}"  // NOLINT\n' for source in sources)
        unit.flush()
        command = [
            "clang-tidy",
            "--quiet",
            f"--config-file={ROOT / '.clang-tidy'}",
            f"--header-filter=^{re.escape(str(ROOT))}/[a-z]",
            unit.name,
            "--",
            *flags,
        ]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return ""
    # A source that does not compile beside the ones before it goes to the next unit.
    broken = set(COMPILE_ERROR.findall(result.stdout))
    if not broken or len(sources) == 1:
        return result.stdout or result.stderr
    later = [source for source in sources[1:] if str(source) in broken]
    later = later or sources[len(sources) // 2 :]
    return tidy([source for source in sources if source not in later], flags) + tidy(later, flags)


def main() -> int:
    work = units(Path(sys.argv[1]), {Path(name).resolve() for name in sys.argv[2:]})
    largest_first = sorted(work, key=lambda unit: -len(work[unit]))
    clean = True
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        for findings in pool.map(lambda unit: tidy(work[unit], unit[1]), largest_first):
            print(findings, end="", flush=True)
            clean = clean and not findings
    return 0 if clean else 1


if __name__ == "__main__":
    sys.exit(main())
