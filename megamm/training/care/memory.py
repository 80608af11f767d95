"""A manifest's `care`: the history and the totals, and whether they still apply to the run that resumes."""

import dataclasses
import json
import zlib
from dataclasses import dataclass
from typing import Any

from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.config import Config
from megamm.errors import UserError
from megamm.training.care.history import History

_VERSION = 1


@dataclass
class Totals:
    skipped_steps: int = 0
    rollbacks: int = 0


class Memory:
    def __init__(self, config: Config, fields: dict[str, Any]) -> None:
        """`fields` are those of the run's manifests. No layout changes either checksum."""
        task = fields["data"], fields["teacher"], config.stages.start, config.optimizer.freeze, vars(config.loss)
        self._task = _checksum(task)  # of what may rightly move the loss or the norm
        care = config.care
        limits = care.skip_factor, care.skip_threshold, care.max_rollbacks, care.loss_rise, care.max_bad_steps
        model = fields.get("origin"), fields["model"]
        update = vars(config.optimizer), vars(config.muon), vars(config.moments)
        self.run = _checksum([task, model, update, limits, care.listed_steps])

    def as_field(self, history: History, totals: Totals) -> dict[str, Any]:
        parts = {"history": dataclasses.asdict(history), "totals": dataclasses.asdict(totals)}
        return {"care": {"version": _VERSION, "task": self._task, **parts}}

    def history_in(self, checkpoint: Checkpoint) -> History:
        """After a change of stage, data or loss it is empty, and nothing is compared with the steps before."""
        saved = _field_of(checkpoint)
        if saved.get("task") == self._task:
            return History(**saved["history"])
        return History(newest_checkpoint=checkpoint.iteration, good_checkpoint=checkpoint.iteration)

    def totals_in(self, checkpoint: Checkpoint) -> Totals:
        return Totals(**_field_of(checkpoint).get("totals", {}))


def _field_of(checkpoint: Checkpoint) -> dict[str, Any]:
    saved = checkpoint.manifest.get("care", {})
    if saved.get("version", _VERSION) > _VERSION:
        raise UserError(f"{checkpoint.folder} has its recent steps in a later release's format. Upgrade megamm.")
    return saved


def _checksum(value: object) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True, default=str).encode())
