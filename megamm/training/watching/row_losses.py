"""The loss of each row of a step: it gives each data source's loss, and the rows to blame for a NaN."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.distributed as dist

from megamm.data.batch import Batch
from megamm.data.segments import row_of
from megamm.data.sources.dataset import Dataset
from megamm.models.outputs import Scores
from megamm.models.stage import Stage
from megamm.parallel.agreement import gather_lists
from megamm.training.model_provider import ModelProvider

from megatron.training.callbacks import Callback, CallbackContext

SourceSums = dict[int, tuple[float, float]]  # by a source's number: its rows' weighted loss, and their weight


class RowLosses(Callback):
    """The sums stay on the device until the step is over. Megatron's reduction would take a collective a source."""

    def __init__(self, models: ModelProvider, dataset: Dataset, group: dist.ProcessGroup) -> None:
        self._models, self._dataset, self._group = models, dataset, group

    def on_train_step_start(self, context: CallbackContext) -> None:
        self._rows: list[int] = []
        self._sums: list[torch.Tensor] = []  # [rows, weighted loss or weight] of each micro-batch
        self._hooks = [stage.register_forward_hook(self._add) for stage in self._models.stages if stage.post_process]

    def on_train_step_end(self, context: CallbackContext) -> None:
        for hook in self._hooks:
            hook.remove()

    def sums(self) -> torch.Tensor:
        """Returns [this rank's rows, 2] on the device: each row's weighted loss, and its weight."""
        return torch.cat(self._sums) if self._sums else torch.zeros(0, 2)

    def source_sums(self, sums: torch.Tensor) -> SourceSums:
        """Returns this rank's part of the sources' losses, from its `sums` on the host."""
        if len(self._dataset.sources) == 1:
            return {}
        numbers = np.searchsorted(
            [rows.stop for rows in self._dataset.ranges], list(map(row_of, self._rows)), side="right"
        )
        return _added(zip(numbers.tolist(), sums.tolist(), strict=True))

    def by_source(self, ranks: Iterable[SourceSums]) -> dict[str, float | None]:
        """Returns each source's loss. Tensor-parallel ranks repeat both sums, which keeps the ratio."""
        if len(self._dataset.sources) == 1:
            return {}
        totals, losses = _added(item for sums in ranks for item in sums.items()), {}
        for number, source in enumerate(self._dataset.sources):
            loss, weight = totals.get(number, (0, 0))
            losses[f"loss/{source.name}"] = loss / weight if weight else None
        return losses

    def not_finite(self) -> list[int]:
        """Returns the rows of all ranks whose loss is not finite. Every rank must call it."""
        finite = self.sums()[:, 0].isfinite().tolist()
        own = [row for row, is_finite in zip(self._rows, finite, strict=True) if not is_finite]
        return sorted(set(gather_lists(own, self._group)))

    @torch.no_grad()
    def _add(self, stage: Stage, inputs: tuple[Batch, ...], scores: Scores) -> None:
        batch, losses = inputs[0], scores.losses
        terms = torch.stack([losses * batch.weights, batch.weights], 1)
        self._sums.append(terms.new_zeros(len(batch.rows), 2).index_add_(0, batch.row_of, terms))
        self._rows += batch.rows


def _added(terms: Iterable[tuple[int, Sequence[float]]]) -> SourceSums:
    totals: SourceSums = {}
    for number, (loss, weight) in terms:
        loss_so_far, weight_so_far = totals.get(number, (0, 0))
        totals[number] = loss_so_far + loss, weight_so_far + weight
    return totals
