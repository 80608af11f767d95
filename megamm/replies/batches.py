"""Joins new prompts and the running rows' latest tokens into the `Batch` of one forward pass."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from megamm.data.batch import Batch, map_tensors
from megamm.data.batch_parts import BatchInputs, BatchRequest
from megamm.data.collate import build_batch
from megamm.data.encoding.encoder import EncodedSample
from megamm.data.encoding.group import Group
from megamm.data.encoding.media_encoder import Decoded
from megamm.data.media.kinds import READERS
from megamm.data.sample import KINDS
from megamm.data.setup import DataSetup
from megamm.data.towers.media_assignment import Assignment, Item, Owner, TowerOptions
from megamm.data.towers.tower_round import TowerRound
from megamm.kernels.upload import upload
from megamm.parallel.layout import Axis, Layout
from megamm.replies.prompts import Prompt, owner_of

_CPU_FEATURES_A_CALL = 64  # A larger call's activations leave the CPU's caches, and take fresh pages each time.


class Batches:
    """Each context-parallel rank has whole rows of its own, and the first stage runs their towers."""

    def __init__(self, setup: DataSetup, layout: Layout, device: torch.device) -> None:
        # FSDP's ranks must all make the same number of calls.
        towers = TowerOptions(rows_a_call=_CPU_FEATURES_A_CALL if device.type == "cpu" and not layout.fsdp else None)
        self._setup = replace(setup, normalization="token", parts=(), reference=None, towers=towers)
        self._layout, self._device = replace(layout, cp=Axis(), dp=Axis()), device
        self._blank = functools.cache(lambda kind: setup.encoder.media.decoded(READERS[kind].blank, setup.dtype))

    def build(
        self, prompts: Sequence[Prompt], running: EncodedSample | None, kinds: Collection[str], rows: int
    ) -> Batch:
        """`kinds` are those of the media that any rank has in this pass, and `rows` is the most that can be running."""
        layout = self._layout
        if layout.pad_to > 1 and not prompts:  # One more fixed shape, or each token would cost a whole micro-batch.
            layout = replace(layout, pad_to=rows)
        groups = [Group((sample,)) for sample in (*(prompt.encoded for prompt in prompts), running) if sample]
        inputs = BatchInputs(BatchRequest("", ()), groups, layout, refuse=lambda row, cause: None)
        assignments, decoded = self._assigned(prompts)
        if self._layout.pp.rank == 0 and (assignments or (kinds and self._layout.fsdp)):
            towers = TowerRound(self._setup, self._layout, 0, (0,), assignments, sorted(kinds))
            for kind, (first, *_) in towers.to_decode.items():
                if first not in decoded:  # FSDP's ranks must all run a tower that one of them runs.
                    decoded[first] = self._blank(kind)
            work = towers.work(decoded, None, for_gpu=self._device.type == "cuda")
            batch = replace(build_batch(self._setup, inputs, towers.owners[0]), towers=work)
        else:
            batch = build_batch(self._setup, inputs, {})
        return batch if self._device.type == "cpu" else map_tensors(lambda x: upload(x, self._device), batch)

    def _assigned(self, prompts: Sequence[Prompt]) -> tuple[list[Assignment], dict[Item, Decoded]]:
        owned, decoded = [], {}
        for row, prompt in enumerate(prompts):
            for number, placed in enumerate(prompt.encoded.media):
                item = Item(placed.media.kind, 0, row, (0, number), len(placed.tokens))
                owned.append((item, Owner(0, owner_of(prompt.key, number, self._layout), 0)))
                if number in prompt.decoded:
                    decoded[item] = prompt.decoded[number]
        owned.sort(key=lambda one: KINDS.index(one[0].kind))
        return [Assignment(n, item, 0, 0, owner, cached=False) for n, (item, owner) in enumerate(owned)], decoded
