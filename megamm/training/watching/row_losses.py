"""The loss of each row of a step: it gives each data source's loss, and the rows to blame for a NaN."""

import numpy as np
import torch
import torch.distributed as dist

from megamm.data.batch import Batch
from megamm.data.dataset import Dataset
from megamm.models.scoring import Scores
from megamm.models.stage import Stage
from megamm.parallel.agreement import gather_lists
from megamm.training.model_provider import ModelProvider

from megatron.training.callbacks import Callback, CallbackContext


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

    def by_source(self) -> dict[str, float | None]:
        """A collective, where there are several sources."""
        if len(sources := self._dataset.sources) == 1:
            return {}
        numbers = np.searchsorted([rows.stop for rows in self._dataset.ranges], self._rows, side="right")
        totals = torch.zeros(len(sources), 2, dtype=torch.float64)
        totals.index_add_(0, torch.from_numpy(numbers), self._on_host())
        dist.all_reduce(totals, group=self._group)  # Tensor-parallel ranks repeat both sums, which keeps the ratio.
        return {
            f"loss/{source.name}": loss / weight if weight else None
            for source, (loss, weight) in zip(sources, totals.tolist(), strict=True)
        }

    def not_finite(self) -> list[int]:
        """A collective."""
        finite = self._on_host()[:, 0].isfinite().tolist()
        own = [row for row, is_finite in zip(self._rows, finite, strict=True) if not is_finite]
        return sorted(set(gather_lists(own, self._group)))

    def _on_host(self) -> torch.Tensor:
        return (torch.cat(self._sums).cpu() if self._sums else torch.zeros(0, 2)).double()

    @torch.no_grad()
    def _add(self, stage: Stage, inputs: tuple[Batch, ...], scores: Scores) -> None:
        batch, losses = inputs[0], scores[0]
        terms = torch.stack([losses * batch.weights, batch.weights], 1)
        self._sums.append(terms.new_zeros(len(batch.rows), 2).index_add_(0, _sample_of_losses(stage, batch), terms))
        self._rows += batch.rows


def _sample_of_losses(stage: Stage, batch: Batch) -> torch.Tensor:
    blocks, draft = batch.blocks, stage.architecture.draft
    if blocks is None or draft is None:
        return batch.sample_of[batch.predicting]
    anchors = blocks.places[blocks.own[blocks.predicting // draft.block_size]]
    return (blocks.context_positions == 0).cumsum(0)[anchors] - 1
