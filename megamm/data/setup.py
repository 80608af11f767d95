"""What every job of a data worker is given: the sets, their encoders, and how work is counted."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from megamm.data.batch import Work
from megamm.data.batch_parts import BatchPart
from megamm.data.encoding.encoder import Encoder
from megamm.data.encoding.group import Group
from megamm.data.encoding.placeholders import PlacedMedia
from megamm.data.findings import Finding, Kind
from megamm.data.sources.dataset import Dataset
from megamm.data.towers.media_assignment import TowerOptions
from megamm.data.towers.video_parts import VideoSharing
from megamm.losses.normalization import total_weight
from megamm.storage import redact

TOWER_WORK = Work._fields[Work._fields.index("media_tokens") : Work._fields.index("slots")]


@dataclass(frozen=True)
class DataSetup:
    datasets: Mapping[str, Dataset]
    encoder: Encoder
    seq_length: int
    normalization: str
    dtype: torch.dtype
    truncate: bool = False
    cost: Callable[[Work], float] = operator.attrgetter("tokens")  # what ranks are balanced by
    towers: TowerOptions = TowerOptions()  # noqa: RUF009
    parts: tuple[BatchPart, ...] = ()
    reference: Encoder | None = None  # of a reference model that takes a batch of its own
    splits: bool = False  # A long document goes on in further samples.
    videos: VideoSharing = VideoSharing()  # noqa: RUF009
    reduced_decoding: bool = False

    @property
    def encoders(self) -> list[Encoder]:
        """Returns an encoder for each model that takes a batch. Model 0 trains, and model 1 is its reference."""
        return [self.encoder, self.reference] if self.reference else [self.encoder]

    def finding(self, name: str, row: int, kind: Kind, cause: object) -> Finding:
        return Finding(row, kind, self.datasets[name].where(row), redact(str(cause)))

    def work(self, group: Group) -> Work:
        supervised = [int(sample.supervised.sum()) for sample in group.sequences]
        work = tower_work(group.media)._replace(
            samples=1,
            tokens=len(group),
            supervised_tokens=sum(supervised),
            weight=total_weight(self.normalization, supervised),
            attended=sum(len(sample) * (len(sample) + 1) // 2 for sample in group.sequences),
        )
        for part in self.parts:
            work = part.work(group, work)
        return work

    def replica_cost(self, work: Work) -> float:
        """Returns the part of the cost that stays with the replica that a pack is assigned to."""
        return self.cost(work._replace(**dict.fromkeys(TOWER_WORK, 0)) if self.towers.balanced else work)


def tower_work(media: Sequence[PlacedMedia]) -> Work:
    seen = [item for item in media if item.media.kind != "audio"]
    heard = [item for item in media if item.media.kind == "audio"]
    return Work(
        media_tokens=sum(len(item.tokens) for item in media),
        patches=sum(item.plan.patches for item in seen),
        patches_attended=sum(item.plan.attended for item in seen),
        audio_tokens=sum(len(item.tokens) for item in heard),
        audio_rows=sum(item.plan.patches for item in heard),
        audio_attended=sum(item.plan.attended for item in heard),
        audio_stem=sum(item.plan.stem for item in heard),
    )
