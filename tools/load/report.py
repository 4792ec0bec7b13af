"""A run's figures, as a mapping, a table and a plot."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from tools.load.scenarios import Run

Report = dict[str, Any]
_PERCENTILES = (50, 90, 99)


def summarize(run: Run, name: str, first_token_goal_ms: float = 2000, gap_goal_ms: float = 500) -> Report:
    answered = [record for record in run.records if not record.error]
    seconds = max(record.ended_s for record in run.records) - min(record.sent_s for record in run.records)
    firsts = [1000 * record.first_token_s for record in answered]
    gaps = [1000 * gap for record in answered for gap in record.gaps_s]
    good = sum(
        1000 * record.first_token_s <= first_token_goal_ms
        and 1000 * max(record.gaps_s, default=0) <= gap_goal_ms
        for record in answered
    )
    errors = Counter(record.error for record in run.records if record.error)
    figures = {"requests": len(run.records), "errors": errors.total(), "seconds": seconds}
    for label, values in (("first token", firsts), ("gap", gaps)):
        figures |= {
            f"{label} p{rank}, ms": float(np.percentile(values, rank)) for rank in _PERCENTILES if values
        }
    figures |= {
        "longest stall, ms": max(gaps, default=0),
        "throughput, tokens/s": sum(record.completion_tokens for record in answered) / seconds,
        "goodput, requests/s": good / seconds,
    }
    for label, pairs in run.shares.items():
        part, whole = map(sum, zip(*pairs, strict=True))
        if whole:
            figures[f"{label}, %"] = 100 * part / whole
    return {
        "name": name,
        "load": asdict(run.load),
        "figures": figures,
        "errors": dict(errors),
        "first_token_ms": firsts,
        "gap_ms": gaps,
    }


def table(reports: Sequence[Report]) -> str:
    labels = dict.fromkeys(label for report in reports for label in report["figures"])
    rows = [["", *(report["name"] for report in reports)]]
    for label in labels:
        values = (report["figures"].get(label) for report in reports)
        rows.append([label, *("-" if value is None else f"{round(value, 2):,}" for value in values)])
    width = max(len(cell) for row in rows for cell in row[1:]) + 3
    lines = [f"{row[0]:34}" + "".join(cell.rjust(width) for cell in row[1:]) for row in rows]
    lines += (
        f"{report['name']}: {n} of {error}" for report in reports for error, n in report["errors"].items()
    )
    return "\n".join(lines)


def plot(reports: Sequence[Report], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    *curves, bars = figure.subplots(1, 3)
    for axes, key, title in zip(curves, ("first_token_ms", "gap_ms"), ("First token", "Gap"), strict=True):
        for index, report in enumerate(reports):
            if report[key]:
                axes.ecdf(report[key], label=report["name"], color=f"C{index}")
        axes.set(title=title, xlabel="ms", ylabel="share at or below", xscale="log")
    curves[0].legend()
    rates = [report["figures"]["throughput, tokens/s"] for report in reports]
    places = range(len(reports))
    bars.bar(
        places, rates, color=[f"C{index}" for index in places], tick_label=[each["name"] for each in reports]
    )
    bars.set(title="Throughput", ylabel="tokens/s")
    figure.savefig(path)
