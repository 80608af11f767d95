"""A stage of a frozen model that runs beside the one that trains, in the same layout: a teacher, say."""

import functools
from contextlib import AbstractContextManager

from megamm.data.batch import Batch
from megamm.models.lora.adapter import Adapter, adapters_off
from megamm.models.stage import Stage
from megamm.models.streams import Streams


class ReferenceStage(Stage):
    """A stage that takes and returns streams, also at the pipeline's end, where the objective reads them."""

    def forward(self, batch: Batch, streams: Streams) -> Streams:  # type: ignore[override]
        with self.without_adapters():
            return self.advance(batch, streams)

    def without_adapters(self) -> AbstractContextManager[None]:
        return adapters_off(self._adapters)

    @functools.cached_property
    def _adapters(self) -> list[Adapter]:
        return [module for module in self.hf.modules() if isinstance(module, Adapter)]
