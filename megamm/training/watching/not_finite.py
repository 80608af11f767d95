"""The messages about a loss or gradients that are not finite, and about a step's rows."""

import math
from typing import Any, TextIO

from megamm.data.loader.loader import Loader
from megamm.training.watching.row_losses import RowLosses

_MOST_NAMED = 8


def explain_not_finite(line: dict[str, Any], loader: Loader, losses: RowLosses, log: TextIO) -> str:
    """Names a few of the step's rows, and writes them all to `log`. Every rank must call it."""
    parts = [key.partition("/")[2] for key in line if key.startswith("grad_norm/") and not math.isfinite(line[key])]
    text = f"step {line['iteration']} has loss {line['loss']} and gradient norm {line['grad_norm']}"
    if parts:
        text += f" (not finite in: {', '.join(parts)})"
    text += ". Lower --lr, or check the model's weights and these rows."
    return text + name_rows(line["iteration"], loader, losses.not_finite(), log)


def rows_of_step(loader: Loader) -> list[str]:
    """Returns the file and the row of each, over all replicas."""
    return [loader.dataset.where(row) for pack in loader.packs for row in pack]


def name_rows(step: int, loader: Loader, not_finite: list[int], log: TextIO) -> str:
    """Returns lines that name a few of the step's rows, and writes them all to `log`."""
    rows, text = rows_of_step(loader), ""
    print(f"the rows of step {step}:", *rows, sep="\n  ", file=log, flush=True)
    if 0 < len(not_finite) < len(rows):
        text = _listed("Rows whose loss is not finite", list(map(loader.dataset.where, not_finite)))
    return text + _listed("The step's rows, which Megatron's log lists in full", rows)


def explain_held_out_loss(name: str, iteration: int, loss: float, fault: str | None) -> str:
    """Explains the loss of the set `name`, "valid" or "test". `fault` names the weights that are not finite."""
    if fault is not None:
        return f"{name}_loss is {loss} after step {iteration}: {fault}. Lower --lr, or check the model's weights."
    return f"{name}_loss is {loss} after step {iteration}, with finite weights. Lower --lr, or check that set's rows."


def _listed(title: str, rows: list[str]) -> str:
    if len(rows) > _MOST_NAMED:
        rows = [*rows[:_MOST_NAMED], f"and {len(rows) - _MOST_NAMED} more"]
    return "\n  ".join([f"\n{title}:", *rows])
