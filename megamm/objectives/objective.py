"""`Objective`: all that training, `check`, `plan` and `inspect` know of a way of training."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from megamm.checkpoint.export.folder import Exporter, export_model
from megamm.checkpoint.weights.on_top import OnTop
from megamm.checkpoint.weights.start import Start
from megamm.config import Config
from megamm.config.section import Section
from megamm.data.batch import Work
from megamm.data.batch_parts import BatchPart
from megamm.data.encoding.encoder import Encoder
from megamm.data.loader.pending_step import Rewrite
from megamm.data.setup import DataSetup
from megamm.losses.memory import loss_bytes
from megamm.models.architecture import Architecture
from megamm.models.flops import FlopCounter
from megamm.models.outputs import Outputs, Scores
from megamm.models.stage import Stage
from megamm.models.streams import Needs
from megamm.objectives.plain.run import PlainRun


class Setup(NamedTuple):
    """What an objective is made from."""

    config: Config
    start: Start
    processor: Callable[[], Any]  # loads it on the first call

    def flags[S: Section](self, kind: type[S]) -> S:
        return self.config.of(kind)


class Reference(NamedTuple):
    """A frozen model that runs beside the one that trains."""

    architecture: Architecture
    start: Start | None  # None if it is the model itself with its adapters off, and so has no weights of its own
    encoder: Callable[[Encoder], Encoder] | None = None  # from the model's. Without one it takes the model's batch.
    shares_inputs: bool = False  # Its embeddings and features are the model's own, so its towers need not run.
    role: str = "reference model"  # what messages call it
    # Its logits are compared with the model's id by id, so its head is cut where the model's is, and may lose rows.
    aligns_logits: bool = False

    def vocabulary_to_cut(self, model: Architecture) -> int:
        """Returns the number of rows that tensor parallelism divides its embedding and its head by."""
        return (model if self.aligns_logits else self.architecture).sizes.vocabulary


class Running(NamedTuple):
    """What a `Rewriter` is made from."""

    data: DataSetup
    stages: Sequence[Stage]  # this rank's, by the time of the first step
    device: torch.device
    group: dist.ProcessGroup  # gloo, of all ranks
    say: Callable[[str], None]


class Rewriter(Protocol):
    """Changes the tokens of a training step's rows, with the weights that the step starts from."""

    def for_step(self, step: int) -> Rewrite | None: ...

    def figures(self, line: dict[str, Any]) -> dict[str, Any]:
        """Returns further fields for the metrics of the latest step."""


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Each way of training is a function that takes an objective and returns a changed copy."""

    # The model
    architecture: Architecture
    on_top: OnTop | None = None  # the first values of what trains on a frozen model
    needs: Needs = Needs()  # noqa: RUF009
    reference: Reference | None = None
    export: Exporter = export_model

    # The data
    encoder: Callable[[], Encoder]
    sequences: tuple[str, ...] = ("",)  # the names of those that the encoder makes of a row
    parts: tuple[BatchPart, ...] = ()
    rewriter: Callable[[Running], Rewriter] | None = None

    # The loss
    score: Callable[[Outputs], Scores]
    coefficients: Mapping[str, float] = field(default_factory=dict)  # of the reported terms that are added to it
    loss_name: str = "ce_loss"  # in the metrics, of the loss without those terms
    loss_flags: tuple[str, ...] = ()  # Checkpoints record them, and a resumed run gives notice of a change.
    step_flags: tuple[str, ...] = ()  # The same, for those that leave a validation's loss as it is.
    plain: tuple[Callable[[PlainRun], None], ...] = ()  # the same for `megamm check`; each way of training adds one

    # What it costs
    flops: Callable[[Architecture, Collection[str]], Callable[[Work], float]] = FlopCounter  # with the frozen parts
    loss_bytes: Callable[[int, int, int, str, int | None], int] = loss_bytes

    # What the user is told
    summary: Mapping[str, str] = field(default_factory=dict)  # further rows of the summary, by their labels
    shown: tuple[str, ...] = ()  # the metrics that the console adds to a step's line
    validated: tuple[str, ...] | None = None  # what `score` reports of held-out rows, unless that is `shown`
    fewer_activations: tuple[str, ...] = ()  # advice for a run that is out of memory
    fewer_weights: tuple[str, ...] = ()
    unplanned: tuple[str, ...] = ()  # notices of what `megamm plan` does not count

    def scores(self, outputs: Outputs) -> Scores:
        """Returns the score, with the terms that have a coefficient added up."""
        scores = self.score(outputs)
        terms = (weight * scores.report[name][0] for name, weight in self.coefficients.items() if name in scores.report)
        return scores._replace(added=sum(terms, scores.added))
