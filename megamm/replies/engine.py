"""The loop that generates. Each pass extends every running reply, and a round's first also prefills new prompts."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from megamm.data.batch import Batch
from megamm.data.encoding.encoder import EncodedSample
from megamm.data.setup import DataSetup
from megamm.errors import UserError
from megamm.kernels.choice import active, use_kernels
from megamm.models.layers.cache import Cache
from megamm.models.stage import Stage
from megamm.models.streams import Needs, Streams, join_streams, split_streams
from megamm.parallel.agreement import AgreedError, gather_objects
from megamm.parallel.layout import Axis, Layout
from megamm.replies.batches import Batches
from megamm.replies.prompts import Prompt

# Ranks meet, and prompts start, once in so many passes. So the towers get fewer and fuller calls, and the replicas run
# their long passes at the same time, instead of each waiting for the others' in turn.
_PASSES_A_ROUND = 4


@dataclass
class Reply:
    key: int  # its prompt's
    prompt_ids: torch.Tensor  # [n], on the host
    last_position: torch.Tensor  # the prompt's: a scalar, or [axes]
    tokens: list[int] = field(default_factory=list)
    has_ended: bool = False  # Its last token is an end token. Otherwise it ran into the limit.

    @functools.cached_property
    def distinct_prompt_ids(self) -> np.ndarray:
        return np.unique(self.prompt_ids.numpy())


# From fp32 logits [n, vocabulary] and the n replies so far to their next tokens [n]. It runs on the last stage.
type Choose = Callable[[torch.Tensor, Sequence[Reply]], torch.Tensor]


class _Status(NamedTuple):
    """What a rank tells the others before a round."""

    is_busy: bool
    is_filling: bool  # It has a place for one more prompt, which did not fit into this pass.
    kinds: set[str]  # of its new prompts' media
    error: str | None


class _Round(NamedTuple):
    prompts: list[Prompt]
    kinds: set[str]  # of the media of all ranks' prompts
    passes: int


def replica_of(layout: Layout) -> Axis:
    """Returns which share of the prompts this rank takes. Context-parallel ranks take different ones."""
    return Axis(layout.dp.rank * layout.cp.size + layout.cp.rank, layout.dp.size * layout.cp.size)


class Engine:
    def __init__(
        self, stages: Sequence[Stage], setup: DataSetup, device: torch.device, group: dist.ProcessGroup
    ) -> None:
        """`stages` are this rank's chunks of the pipeline, and `group` is a gloo group of all ranks."""
        self._stages, self._device, self._group = stages, device, group
        self._layout, self._groups = stages[0].layout, stages[0].pg_collection
        self._batches, self._seq_length = Batches(setup, self._layout, device), setup.seq_length

    def generate(
        self, prompts: Iterable[Prompt], choose: Choose, end_tokens: Collection[int], max_new_tokens: int, rows: int
    ) -> Iterator[Reply]:
        """Yields the replies as they end, with at most `rows` running. Every rank must call it, and take them all.

        The ranks of a replica give the same prompts, and get the same replies. A `UserError` from `prompts` on any rank
        is raised on all.
        """
        waiting, cache, running = _Waiting(prompts), Cache(rows, self._device), list[Reply]()
        is_coupled = self._layout.fsdp or self._layout.ep.size > 1  # Other replicas then need an idle one's passes.
        with self._evaluating():
            while round_ := self._next_round(waiting, rows, len(running)):
                new, kinds, passes = round_
                for _ in range(passes):
                    if not (new or running or is_coupled):
                        break
                    batch = self._batches.build(new, _latest_tokens(running), kinds, rows)
                    cache.begin_pass([len(prompt.encoded) for prompt in new], batch.split.width)
                    started, new, kinds = list(map(_start, new)), [], set()
                    replies, running = started + running, running + started  # as the pass and the cache hold them
                    for reply, token in zip(replies, self._next_tokens(batch, cache, choose, replies), strict=True):
                        reply.tokens.append(token)
                        reply.has_ended = token in end_tokens
                    yield from _take_finished(running, cache, max_new_tokens)

    def _next_round(self, waiting: "_Waiting", rows: int, running: int) -> _Round | None:
        """Takes prompts for the free places, and agrees with all ranks. Returns None once none has work."""
        new, error = list[Prompt](), None
        try:
            new = waiting.take(rows - running, self._seq_length)
        except UserError as raised:
            error = str(raised)
        kinds = {item.media.kind for prompt in new for item in prompt.encoded.media}
        ranks = gather_objects(_Status(bool(new or running), waiting.was_cut_short, kinds, error), self._group)
        if errors := [rank.error for rank in ranks if rank.error is not None]:
            raise AgreedError(errors[0])
        if not any(rank.is_busy for rank in ranks):
            return None
        passes = 1 if any(rank.is_filling for rank in ranks) else _PASSES_A_ROUND
        return _Round(new, kinds.union(*(rank.kinds for rank in ranks)), passes)

    @torch.no_grad()
    def _next_tokens(self, batch: Batch, cache: Cache, choose: Choose, replies: Sequence[Reply]) -> list[int]:
        """Takes the batch through the pipeline, and returns the last stage's choice on every stage."""
        pipeline, (rank, size) = self._groups.pp, self._layout.pp
        tokens = torch.empty(len(replies), dtype=torch.long, device=self._device)
        for stage in self._stages:
            output = stage.predict(batch, {} if stage.pre_process else self._receive(stage, batch), cache)
            if isinstance(output, dict):
                sent = join_streams([output]).to(stage.config.params_dtype).flatten()
                dist.send(sent, group=pipeline, group_dst=(rank + 1) % size)
            elif replies:
                tokens.copy_(choose(self._whole_vocabulary(output), replies))
                _broadcast(tokens, self._groups.tp, 0)  # A choice may be random.
        if replies:
            _broadcast(tokens, pipeline, size - 1)
        return tokens.tolist()

    def _receive(self, stage: Stage, batch: Batch) -> Streams:
        shapes, pipeline, (rank, size) = stage.input_shapes(batch, Needs()), self._groups.pp, self._layout.pp
        count = sum(torch.Size(shape).numel() for shape in shapes.values())
        joined = torch.empty(count, dtype=stage.config.params_dtype, device=self._device)
        dist.recv(joined, group=pipeline, group_src=(rank - 1) % size)
        return split_streams(joined, [shapes])[0]

    def _whole_vocabulary(self, logits: torch.Tensor) -> torch.Tensor:
        if self._layout.tp.size > 1:
            parts = [torch.empty_like(logits) for _ in range(self._layout.tp.size)]
            dist.all_gather(parts, logits.contiguous(), self._groups.tp)
            logits = torch.cat(parts, 1)
        return logits[:, : self._stages[0].architecture.sizes.vocabulary].float()

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes, kernels = [stage.training for stage in self._stages], active()
        for stage in self._stages:
            stage.eval()
        if kernels.attention == "cudnn":  # It would build a plan for each number of prompt tokens.
            use_kernels(replace(kernels, attention="torch"))
        try:
            yield
        finally:
            use_kernels(kernels)
            for stage, mode in zip(self._stages, modes, strict=True):
                stage.train(mode)
                for unit in stage.modules():
                    if isinstance(unit, FSDPModule):  # A gathered copy would outlive the optimizer's next step.
                        unit.reshard()


class _Waiting:
    def __init__(self, prompts: Iterable[Prompt]) -> None:
        self._prompts = iter(prompts)
        self._next: Prompt | None = None

    @property
    def was_cut_short(self) -> bool:
        """Says whether the last `take` stopped at its limit of tokens."""
        return self._next is not None

    def take(self, rows: int, tokens: int) -> list[Prompt]:
        """Returns the next prompts, up to that many rows and, unless the first is longer, that many tokens."""
        taken: list[Prompt] = []
        while len(taken) < rows:
            self._next = self._next or next(self._prompts, None)
            if self._next is None or (taken and len(self._next.encoded) > tokens):
                break
            tokens -= len(self._next.encoded)
            taken.append(self._next)
            self._next = None
        return taken


def _start(prompt: Prompt) -> Reply:
    positions = prompt.encoded.position_ids
    assert positions is not None
    # Copies, or the reply would keep a worker's memory mapped, with the pixels in it.
    return Reply(prompt.key, prompt.encoded.input_ids.clone(), positions[..., -1].clone())


def _take_finished(running: list[Reply], cache: Cache, max_new_tokens: int) -> Iterator[Reply]:
    """Removes them from `running` and from the cache. In both, the last row takes a finished one's slot."""
    for slot in reversed(range(len(running))):
        if (reply := running[slot]).has_ended or len(reply.tokens) == max_new_tokens:
            cache.release(slot)
            running[slot] = running[-1]
            running.pop()
            yield reply


def _latest_tokens(running: Sequence[Reply]) -> EncodedSample | None:
    """Returns them as one sample, of which all predict. After media, positions go on from the prompt's last."""
    if not running:
        return None
    ids, counts = torch.tensor([(reply.tokens[-1], len(reply.tokens)) for reply in running]).unbind(1)
    positions = torch.stack([reply.last_position for reply in running], -1) + counts
    return EncodedSample(ids, torch.ones(len(ids), dtype=torch.bool), position_ids=positions)


def _broadcast(tensor: torch.Tensor, group: dist.ProcessGroup, source: int) -> None:
    if group.size() > 1:
        dist.broadcast(tensor, group=group, group_src=source)
