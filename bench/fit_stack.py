#!/usr/bin/env python3
"""Fits figures of a stack's profile to measured runs, and scores the jobs left out.

The runs are the published ones, of which every third job of each source is left out, and those of
stacks.py that are marked `fit`. Without figures it only scores; fitting needs SciPy.
Run it from the repository's root:

  bench/fit_stack.py torchtitan attention_efficiency fp8_efficiency
"""

from __future__ import annotations

import argparse
import json
import math
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from published import score

import stacks

Row = dict[str, Any]
# A figure that moves by all of its value costs as much as a 2% error in every run.
PRIOR = 0.02


def split(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Those to fit to, and those left out."""
    places: dict[str, dict[str, int]] = defaultdict(dict)
    parts: tuple[list[Row], list[Row]] = ([], [])
    for row in rows:
        seen = places[row["source"]]
        parts[seen.setdefault(row["group"], len(seen)) % 3 == 2].append(row)
    return parts


def fit(
    rows: list[Row], projected: list[Row], start: dict[str, float], profile: Path, parorch: str
) -> None:
    """Leaves the fitted figures in `profile`, which the rows name as their stack."""
    from scipy.optimize import least_squares

    base = json.loads(profile.read_text())

    def residuals(values: list[float]) -> list[float]:
        profile.write_text(json.dumps(base | dict(zip(start, values, strict=True))))
        answers = [(score.ask(row, parorch, True), row["step_ms"]) for row in rows]
        errors = [math.log(answer[1] / ms) for answer, ms in answers if answer and ms]
        # Cauchy's loss, since a few runs are many times slower than any model says.
        damped = [math.copysign(0.1 * math.sqrt(math.log1p((e / 0.1) ** 2)), e) for e in errors]
        moves = [(v - s) / max(s, 0.3) for v, s in zip(values, start.values(), strict=True)]
        own = [math.log1p(e) for row in projected for e in stacks.errors_of(row, parorch)]
        return [
            *(e / math.sqrt(len(errors)) for e in damped),
            *(e / math.sqrt(len(projected)) for e in own),
            *(PRIOR * move for move in moves),
        ]

    most = [
        1 if "overlap" in name or "fp8" in name else 10 if "efficiency" in name else 100
        for name in start
    ]
    first = [min(max(v, 0.05), m - 0.05) for v, m in zip(start.values(), most, strict=True)]
    found = least_squares(residuals, first, bounds=(0.01, most), diff_step=1e-2, max_nfev=12).x
    figures = {name: float(f"{value:.2g}") for name, value in zip(start, found, strict=True)}
    profile.write_text(json.dumps(base | figures))
    print(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack")
    parser.add_argument("figures", nargs="*", help="fields that the stack's profile has")
    parser.add_argument("--parorch", default="build/bin/parorch")
    options = parser.parse_args()
    shipped = json.loads(Path(f"stacks/{options.stack}.json").read_text())
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile.json")
        profile.write_text(json.dumps({"base": options.stack}))
        rows = score.load(Path("bench/published/runs.jsonl"))
        fitted, left_out = split(
            [r | {"stack": str(profile)} for r in rows if r["stack"] == options.stack]
        )
        projected = [
            r | {"stack": str(profile)}
            for r in stacks.load(stacks.ROWS)
            if r["stack"] == options.stack
        ]
        if options.figures:
            start = {name: shipped[name] for name in options.figures}
            fit(fitted, [r for r in projected if r["fit"]], start, profile, options.parorch)
        print("On the jobs left out:")
        if left_out:
            print(score.table(score.score(left_out, options.parorch, True)))
        stacks.score([r for r in projected if not r["fit"]], options.parorch)


if __name__ == "__main__":
    main()
