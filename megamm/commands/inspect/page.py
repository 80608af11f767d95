"""Lays the surveys out. The page has no script and loads nothing, and Jinja escapes every value."""

from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import numpy as np

from megamm.commands.inspect.survey import Survey
from megamm.config import Config
from megamm.data.encoding.chat import ChatTemplate

_BARS = 12


class Bar(NamedTuple):
    label: str
    rows: int
    size: float  # a share of the longest
    is_over: bool = False


def render_page(config: Config, surveys: Sequence[Survey], template: ChatTemplate, every_row: bool) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"number": "{:,.0f}".format, "percent": "{:.1%}".format}
    page = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    actions = {
        "bad": "skipped" if config.data.on_bad_sample == "skip" else "ends the run",
        "long": "ends the run" if config.data.on_long_sample == "error" else "skipped",
        "truncated": "truncated",
        "empty": "skipped",
    }
    sets = [_figures(survey, config.data.seq_length) for survey in surveys]
    ends = bool(template.end_token)
    return page.render(config=config, every_row=every_row, sets=sets, actions=actions, has_end_token=ends)


def _figures(survey: Survey, seq_length: int) -> dict[str, Any]:
    dataset, records = survey.dataset, survey.records
    readable, fills = records[records["tokens"] > 0], np.array(survey.pack_tokens) / seq_length
    parts = [records[rows.start : rows.stop] for rows in dataset.ranges]
    estimates = np.array([len(part) * _mean(part["length"][part["seen"]]) for part in parts])
    shares = dataset.weights or estimates / max(estimates.sum(), 1)
    sources = [
        {
            "source": source,
            "share": share,
            "examined": part["seen"].sum(),
            **{field: _mean(part[field][part["tokens"] > 0]) for field in ("tokens", "supervised", "media_tokens")},
        }
        for source, share, part in zip(dataset.sources, shares, parts, strict=True)
    ]
    media_tokens = readable["media_tokens"]
    return {
        "survey": survey,
        "sources": sources,
        "fill": _mean(fills),
        "supervised": readable["supervised"].sum() / max(readable["tokens"].sum(), 1),
        "problems": sorted(survey.problems.values()),
        "charts": {
            ("Length", "tokens", "samples"): _bars(readable["tokens"], seq_length),
            ("Image and video tokens", "tokens", "samples"): _bars(media_tokens[media_tokens > 0], seq_length),
            ("Pack fill", "percent", "packs"): _bars(np.floor(100 * fills).astype(int), 100),
        },
    }


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0


def _bars(values: np.ndarray, limit: int) -> list[Bar]:
    """All that is over the limit shares one bar, so that one outlier does not squeeze the rest."""
    within, over = values[values <= limit], values[values > limit]
    bars = []
    if len(within):
        low, high = int(within.min()), int(within.max())
        width = -(-(high - low + 1) // _BARS)
        for number, count in enumerate(np.bincount((within - low) // width).tolist()):
            first, last = low + number * width, min(low + (number + 1) * width - 1, high)
            bars.append(Bar(f"{first:,}" + f" to {last:,}" * (last > first), count, 0))
    if len(over):
        bars.append(Bar(f"{limit + 1:,} to {over.max():,}", len(over), 0, is_over=True))
    return [bar._replace(size=bar.rows / max(other.rows for other in bars)) for bar in bars]
