"""Scores replies against their references. A metric imports its library itself, so that other runs start without it."""

import functools
import inspect
import math
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torchvision.ops import box_iou

from megamm.errors import UserError

UNENDED = "unended_replies"  # the figure that is reported beside the metrics
_NUMBER = r"\s{0,20}(-?\d{1,9}(?:\.\d{1,20})?)\s{0,20}"
_BOX = re.compile(rf"[\[(]{_NUMBER},{_NUMBER}(?:,|[\])], ?[\[(]){_NUMBER},{_NUMBER}[\])]")


class Score(NamedTuple):
    """One row's. A set's figure is the sum of the totals over the sum of the weights."""

    total: float
    weight: float = 1


type Metric = Callable[[str, Sequence[str]], Score]  # of a prediction, and the reference with any other right answers


def figure(scores: Iterable[Score]) -> float:
    """Returns NaN if nothing counts."""
    total, weight = map(math.fsum, zip(Score(0, 0), *scores, strict=True))
    return total / weight if weight else math.nan


def exact_match(prediction: str, reference: str) -> Score:
    return Score(float(prediction == reference))


def cer(prediction: str, reference: str) -> Score:
    import jiwer

    return _errors(jiwer.process_characters(reference, prediction))


def wer(prediction: str, reference: str) -> Score:
    import jiwer

    return _errors(jiwer.process_words(reference, prediction))


def anls(prediction: str, reference: str) -> Score:
    """As DocVQA defines it: case and runs of white space do not count, and nor does a reply that is half wrong."""
    from rapidfuzz.distance import Levenshtein

    texts = [" ".join(text.lower().split()) for text in (prediction, reference)]
    # Its script takes the length in upper case, in which a ligature or a sharp s is two letters.
    distance = Levenshtein.distance(*texts) / max(1, *(len(text.upper()) for text in texts))
    return Score(1 - distance if distance < 0.5 else 0.0)


def iou(prediction: str, reference: str) -> Score:
    """Pairs the boxes, the best overlap first. One that is left over counts as 0. A reference must have a box."""
    found, wanted = _boxes(prediction), _boxes(reference)
    if not len(wanted):
        return Score(0, 0)
    overlaps, total = box_iou(found, wanted).nan_to_num(0).clamp(min=0), 0.0
    for _ in range(min(overlaps.shape)):
        row, column = divmod(int(overlaps.argmax()), len(wanted))
        total += float(overlaps[row, column])
        overlaps[row] = overlaps[:, column] = 0
    return Score(total / max(overlaps.shape))


BUILT_IN = {"exact-match": exact_match, "cer": cer, "wer": wer, "anls": anls, "iou": iou}


def reported_name(name: str) -> str:
    return name.rpartition(":")[2].replace("-", "_")


def load_metrics(flag: str, names: Sequence[str]) -> dict[str, Metric]:
    """Returns the metrics, by the names under which they are reported."""
    metrics: dict[str, Metric] = {}
    for name in dict.fromkeys(names):
        key = reported_name(name)
        if key in (*metrics, UNENDED) or key.endswith("loss"):
            raise UserError(f"{flag} {name} would be reported as `{key}`, as a loss or another metric is. Rename it.")
        if name in BUILT_IN:
            metrics[key] = functools.partial(_on_answers, BUILT_IN[name])
        elif ":" in name:
            metrics[key] = functools.partial(_call_own, f"{flag} {name}", _import_own(flag, name))
        else:
            raise UserError(f"{flag} {name} is no metric. Give {', '.join(BUILT_IN)} or module:function.")
    return metrics


def _on_answers(metric: Callable[[str, str], Score], prediction: str, references: Sequence[str]) -> Score:
    """Leaves out a reply's reasoning, and the white space around its answer, which a template may have written."""
    answer, *right = (text.rpartition("</think>")[2].strip() for text in (prediction, *references))
    return max(metric(answer, one) for one in (right if metric in (exact_match, anls) else right[:1]))


def _errors(edits: Any) -> Score:
    wrong = edits.substitutions + edits.deletions
    return Score(wrong + edits.insertions, wrong + edits.hits)


def _boxes(text: str) -> torch.Tensor:
    """Returns [n, 4], from `[x1, y1, x2, y2]` or `(x1,y1),(x2,y2)`."""
    return torch.tensor([list(map(float, box)) for box in _BOX.findall(text)], dtype=torch.float64).view(-1, 4)


def _import_own(flag: str, name: str) -> Callable[[str, str], Any]:
    if str(Path.cwd()) not in sys.path:  # Python puts the script's folder there, which need not be the user's.
        sys.path.append(str(Path.cwd()))
    try:
        function = pkgutil.resolve_name(name)
        inspect.signature(function).bind("prediction", "reference")
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise UserError(
            f"{flag} {name}: {error}. Give module:function, with a module in the working folder or on PYTHONPATH, "
            "and a function of a prediction and a reference."
        ) from None
    return function


def _call_own(name: str, function: Callable[[str, str], Any], prediction: str, references: Sequence[str]) -> Score:
    try:
        value = function(prediction, references[0])
        if value is not None and not math.isfinite(value):
            raise ValueError(f"it returns {value}")
    except Exception as error:
        raise UserError(f"{name} fails with {error!r}. It must return a number, or None to leave a row out.") from None
    return Score(0, 0) if value is None else Score(float(value))
