"""The page of `--html`. It has no script and loads nothing, and Jinja escapes every value."""

import functools
import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import jinja2
from rapidfuzz.distance import Indel

from megamm.atomic_files import atomic_file, check_writable
from megamm.commands.predict.differences import marked, whole
from megamm.commands.predict.flags import PredictFlags
from megamm.commands.predict.output import Line
from megamm.commands.predict.questions import SET
from megamm.commands.predict.results import Results
from megamm.commands.predict.summary import as_number, figure_rows, remarks
from megamm.commands.predict.view import view_question
from megamm.data.loader.workers import Workers
from megamm.errors import UserError

_START = b"<!doctype html>\n<!-- megamm predict -->"
_ERROR_RATES = ("cer", "wer")
_MOST_SKIPPED = 100  # that are listed

type _Merit = Callable[[Line], float | None]  # More is better. None: the line has no score.


def check_page(flags: PredictFlags) -> None:
    """The page is replaced, so it must not be a file that holds something else."""
    if (path := flags.page.file) is None:
        return
    if path.suffix.lower() not in (".html", ".htm") or path.resolve() == flags.output.resolve():
        raise UserError(f"--html {path} must be a file of its own. Give a name that ends in .html.")
    check_writable("--html's folder", path.parent)
    if path.exists():
        try:
            with path.open("rb") as file:
                is_free = file.read(len(_START)) in (b"", _START)
        except OSError:
            is_free = False
        if not is_free:
            raise UserError(f"--html would replace {path}, which holds something else. Choose another file.")


def write_page(flags: PredictFlags, results: Results, keys: Sequence[str], workers: Workers) -> None:
    path, dataset, key = flags.page.file, workers.setup.datasets[SET], keys[0]
    assert path is not None
    highest_is_worst = flags.page.worst == "highest" if flags.page.worst else key in _ERROR_RATES
    merit = functools.partial(_merit, key, highest_is_worst)
    files = [results.lines, results.other] if results.other else [results.lines]
    rows = list(zip(*files, strict=True))  # each with a line of each model
    replied = [number for number, lines in enumerate(rows) if "skipped" not in lines[0]]
    shown = heapq.nsmallest(flags.page.rows, replied, lambda number: _order(rows[number], merit))
    views = [workers.submit(view_question, number, flags.data.task == "preference") for number in shown]
    models = [
        {
            "name": lines[0]["model"],
            "figures": figure_rows(results.figures(lines is results.other), keys, dataset, len(lines)),
            "remarks": remarks(lines),
        }
        for lines in files
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"number": "{:,}".format, "score": as_number}
    page = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8")).render(
        models=models,
        keys=keys,
        replied=len(replied),
        verdicts=Counter(_verdict(rows[number], merit) for number in replied),
        rows=[
            _row(rows[number], merit) | {"question": view.result()} for number, view in zip(shown, views, strict=True)
        ],
        skipped=[line for line in results.lines if "skipped" in line][:_MOST_SKIPPED],
    )
    try:
        with atomic_file(path.resolve()) as file:
            file.write(page.replace("\0", "\N{SYMBOL FOR NULL}").encode(errors="replace"))
    except OSError as error:
        raise UserError(f"--html {path} cannot be written ({error.strerror}). The replies are saved.") from None


def _merit(key: str, highest_is_worst: bool, line: Line) -> float | None:
    score = line["scores"].get(key)
    return -score if score is not None and highest_is_worst else score


def _order(lines: Sequence[Line], merit: _Merit) -> tuple[bool, float, float, float]:
    """Puts the worst first. Of equals, that is the one that the other model does best, and then the least like."""
    own, score = lines[0], merit(lines[0])
    wanted = own["reference"] if own["reference"] is not None else lines[-1]["prediction"] or ""
    likeness = Indel.normalized_similarity(own["prediction"].strip(), wanted.strip())
    return score is None, score or 0, -(merit(lines[-1]) or 0), likeness


def _verdict(lines: Sequence[Line], merit: _Merit) -> str:
    """Says how the first model does beside the other."""
    own, other = merit(lines[0]), merit(lines[-1])
    if own is None or other is None:
        return "unscored"
    return "equal" if own == other else "better" if own > other else "worse"


def _row(lines: Sequence[Line], merit: _Merit) -> dict[str, Any]:
    """A reply is marked against its reference. Without one, it is marked against the other model's reply."""
    sides = []
    for line, opposite in zip(lines, reversed(lines), strict=True):
        reply, reference = line["prediction"], line["reference"]
        against = opposite["prediction"] if reference is None else reference
        side: dict[str, Any] = {"line": line, "reply": None, "reference": None}
        if reply is not None:
            side["reply"] = whole(reply) if against is None else marked(reply, against)
            side["reference"] = None if reference is None else marked(reference, reply)
        sides.append(side)
    return {"where": lines[0]["row"], "verdict": _verdict(lines, merit), "sides": sides}
