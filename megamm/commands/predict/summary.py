"""The figures as people read them, on the console and on the page."""

import math
from collections.abc import Mapping, Sequence

from megamm.commands.predict.flags import PredictFlags
from megamm.commands.predict.output import Line
from megamm.commands.predict.results import Results
from megamm.data.sources.dataset import Dataset


def counts_of(lines: Sequence[Line]) -> dict[str, int]:
    replied = [line for line in lines if "skipped" not in line]
    unscored = sum(line["reference"] is None for line in replied)
    return {"rows": len(lines), "skipped": len(lines) - len(replied), "without_reference": unscored}


def as_number(value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else f"{value:.4f}"


def figure_rows(figures: Mapping[str, float], keys: Sequence[str], dataset: Dataset, total: int) -> list[list[str]]:
    """Returns the name, the rows and each metric, for the set and then for each of several sources."""
    rows = [["all, by weight" if dataset.weights and dataset.sources[1:] else "all", f"{total:,}"]]
    rows[0] += [as_number(figures[key]) for key in keys]
    for source, held in zip(dataset.sources, dataset.ranges, strict=True) if dataset.sources[1:] else ():
        count = len(range(held.start, min(held.stop, total)))
        rows.append([source.name, f"{count:,}", *(as_number(figures[f"{key}/{source.name}"]) for key in keys)])
    return rows


def remarks(lines: Sequence[Line]) -> list[str]:
    """Returns a sentence for each kind of row that the figures miss or may wrong."""
    counts, most = counts_of(lines), lines[0]["settings"]["--eval-max-new-tokens"]
    cut = sum(not line["ended"] for line in lines) - counts["skipped"]
    said = (
        (counts["skipped"], "skipped, and not scored"),
        (counts["without_reference"], "without a reference, and not scored"),
        (cut, f"with a reply that was cut at --eval-max-new-tokens {most}"),
    )
    return [f"{count:,} {'row' if count == 1 else 'rows'} {what}" for count, what in said if count]


def summary(flags: PredictFlags, results: Results, keys: Sequence[str], dataset: Dataset) -> str:
    table = [["source", "rows", *keys], *figure_rows(results.figures(), keys, dataset, len(results.lines))]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    shown = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table]
    written = f"wrote {' and '.join(str(path) for path in (flags.output, flags.page.file) if path)}"
    text = "\n".join(
        [*(shown if any(line["scores"] for line in results.lines) else ()), *remarks(results.lines), written]
    )
    return text.encode(errors="backslashreplace").decode()
