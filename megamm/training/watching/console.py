"""A metrics line as the console shows it."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

_SHOWN = ("accuracy", "aux_loss", "expert_load_max")
_ROW_COUNTS = ("skipped_rows", "truncated_rows")
_NOTABLE_WAIT = 0.1  # of a step


def step_text(line: dict[str, Any], steps: int, seconds_a_step: float, shown: Sequence[str]) -> str:
    iteration, waited = line["iteration"], line["data_wait_seconds"] / line["seconds"]
    cells = [
        f"step {iteration:>{len(str(steps))}}/{steps}",
        f"loss {line['loss']:.4f}",
        *(f"{key} {line[key]:.4f}" for key in dict.fromkeys([*_SHOWN, *shown]) if line.get(key) is not None),
        f"grad norm {line['grad_norm']:.3f}",
        f"lr {line['lr']:.2e}",
        f"{line['samples']} samples",
        *(f"{line[key]:,} {key.replace('_', ' ')}" for key in _ROW_COUNTS if line.get(key)),
        f"{line['tokens_per_s']:,.0f} tokens/s",
        f"MFU {line['mfu']:.0%}",
    ]
    if waited >= _NOTABLE_WAIT:
        cells.append(f"{waited:.0%} waiting for data")
    left = timedelta(seconds=round((steps - iteration) * seconds_a_step))
    return " | ".join([*cells, f"{line['peak_memory_bytes'] / 2**30:.1f} GiB", f"ETA {left}"])


def idle_step_text(line: dict[str, Any], steps: int) -> str:
    if not line["samples"]:
        reason = "every sample of this step was skipped"
    elif not line["supervised_tokens"]:
        reason = "no sample of this step has a token to learn"
    else:  # Only a draft gives supervised tokens no weight.
        reason = "no reply is long enough for a block"
    return f"step {line['iteration']}/{steps} | no loss: {reason}"


def evaluation_text(iteration: int, losses: dict[str, float]) -> str:
    shown = {key: x if isinstance(x, int) else f"{x:.4f}" for key, x in losses.items() if "_slot_" not in key}
    return " | ".join([f"step {iteration}", *(f"{key} {text}" for key, text in shown.items())])
