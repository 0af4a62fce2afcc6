#!/usr/bin/env python3
"""Score `parorch plan` against measured runs; models/ and clusters.json lie beside each runs file.

Rows that plan refuses (exit code 2) count only under `refused`. Step-time error covers all other
rows with a real time, even those said not to fit. A group is ranked if it has 4 or more answered
rows, one of which really ran and one of which is said to fit. Its pick is the fastest row said to
fit; regret is the pick's real time over the group's best, for picks that really ran.
"""

import argparse
import json
import math
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Answer = tuple[bool, float] | None  # (fits, step_ms), or None if refused
Scores = dict[str, dict[str, float | None]]
MIN_GROUP = 4


def load(path: Path) -> list[Row]:
    """The rows of a runs file, each with its model's path and its cluster's flags added."""
    folder = path.resolve().parent
    clusters = json.loads((folder / "clusters.json").read_text())
    rows = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    for row in rows:
        row["model_path"] = str(folder / "models" / row["model"])
        row["plan_flags"] = clusters[row["cluster"]]["plan_flags"]
    return rows


def command(row: Row, parorch: str, with_stack: bool) -> list[str]:
    profile = Path(__file__).resolve().parents[1] / "clusters" / f"{row['cluster']}.json"
    words = [parorch, "plan", "--json", "--model", row["model_path"], "--offload", "none"]
    words += ["--hardware", str(profile)] if profile.is_file() else row["plan_flags"]
    for key, value in row["keys"].items():
        words.append(f"--{key.replace('_', '-')}={str(value).lower()}")
    return words + (["--stack", row["stack"]] if with_stack else [])


def ask(row: Row, parorch: str, with_stack: bool) -> Answer:
    words = command(row, parorch, with_stack)
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode == 2:
        return None
    if done.returncode != 0:
        raise RuntimeError(f"exit code {done.returncode} from {' '.join(words)}\n{done.stderr}")
    layouts = json.loads(done.stdout)
    return (layouts[0]["fits"], layouts[0]["step_ms"]) if layouts else None


def sample(rows: Iterable[Row], every: int) -> list[Row]:
    """Each Nth group of each source, from its first, so that no source drops out."""
    places: dict[str, dict[str, int]] = defaultdict(dict)
    kept = []
    for row in rows:
        seen = places[row["source"]]
        if seen.setdefault(row["group"], len(seen)) % every == 0:
            kept.append(row)
    return kept


def share(flags: list[bool]) -> float | None:
    return sum(flags) / len(flags) if flags else None


def summarise(pairs: list[tuple[Row, Answer]]) -> dict[str, float | None]:
    known = [(row, *answer) for row, answer in pairs if answer is not None]
    errors = sorted(abs(ms / row["step_ms"] - 1) for row, _, ms in known if row["step_ms"])
    groups: dict[str, list[tuple[Row, bool, float]]] = defaultdict(list)
    for item in known:
        groups[item[0]["group"]].append(item)
    picks_oom, regrets = [], []
    for group in groups.values():
        real = [row["step_ms"] for row, _, _ in group if row["step_ms"]]
        said_to_fit = [item for item in group if item[1]]
        if len(group) < MIN_GROUP or not real or not said_to_fit:
            continue
        pick = min(said_to_fit, key=lambda item: item[2])[0]
        picks_oom.append(pick["oom"])
        if pick["step_ms"]:
            regrets.append(pick["step_ms"] / min(real))
    return {
        "rows": len(pairs),
        "refused": len(pairs) - len(known),
        "oom_rows": sum(row["oom"] for row, _, _ in known),
        "median_error": statistics.median(errors) if errors else None,
        "p90_error": errors[math.ceil(0.9 * len(errors)) - 1] if errors else None,
        "false_fits": share([fits for row, fits, _ in known if row["oom"]]),
        "false_ooms": share([not fits for row, fits, _ in known if not row["oom"]]),
        "groups": len(picks_oom),
        "best_oom": share(picks_oom),
        "median_regret": statistics.median(regrets) if regrets else None,
    }


def score(
    rows: Iterable[Row], parorch: str = "parorch", with_stack: bool = False, every: int = 1
) -> Scores:
    """Figures by source and for "all", of rows from load(). Errors and shares are fractions."""
    pairs = [(row, ask(row, parorch, with_stack)) for row in sample(rows, every)]
    sources = dict.fromkeys(row["source"] for row, _ in pairs)
    scores = {name: summarise([p for p in pairs if p[0]["source"] == name]) for name in sources}
    return {**scores, "all": summarise(pairs)}


def table(scores: Scores) -> str:
    formats = {"rows": "d", "refused": "d", "oom_rows": "d", "groups": "d", "median_regret": ".2f"}
    lines = [["source", *scores["all"]]]
    for name, figures in scores.items():
        lines.append(
            [
                name,
                *(
                    "-" if v is None else format(v, formats.get(k, ".1%"))
                    for k, v in figures.items()
                ),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
        for line in lines
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUNS.jsonl")
    parser.add_argument("--parorch", default="parorch", metavar="BIN")
    parser.add_argument(
        "--with-stack", action="store_true", help="add --stack with each row's stack"
    )
    parser.add_argument(
        "--every", type=int, default=1, metavar="N", help="each Nth group of each source only"
    )
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.every < 1:
        parser.error("--every must be at least 1")
    if shutil.which(args.parorch) is None:
        parser.error(f"cannot run {args.parorch}; give --parorch BIN")
    try:
        scores = score(
            [row for path in args.runs for row in load(path)],
            args.parorch,
            args.with_stack,
            args.every,
        )
    except (OSError, RuntimeError) as error:
        sys.exit(f"score.py: {error}")
    print(json.dumps(scores, indent=2) if args.json else table(scores))


if __name__ == "__main__":
    main()
