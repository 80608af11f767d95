"""A teacher that runs here: it writes replies, and scores the supervised tokens."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megamm.commands.label.flags import LabelFlags
from megamm.commands.label.sampling import RowSampler, choice_for
from megamm.data.encoding.encoder import Encoder
from megamm.data.setup import DataSetup
from megamm.errors import BadSample
from megamm.hf.source import HFSource
from megamm.losses.head import Head
from megamm.losses.top_k import linear_top_k
from megamm.objectives.distillation.stored.folder import Record
from megamm.objectives.distillation.stored.sample_key import sample_key, text_key
from megamm.parallel.layout import Layout
from megamm.replies.engine import Engine
from megamm.replies.greedy import Greedy
from megamm.replies.prompts import Prompt, make_prompt
from megamm.replies.rows import Row, with_reply
from megamm.replies.settings import end_tokens
from megamm.replies.stock.generation import generate
from megamm.replies.stock.inputs import EncodedRow, encode_prompt, in_batches, model_inputs, on_device
from megamm.training.setup.model import compute_dtype


def setup_of(encoder: Encoder, dtype: torch.dtype) -> DataSetup:
    """Returns the engine's. It limits no prompt, as `LocalTeacher` applies --seq-length itself."""
    return DataSetup({}, encoder, sys.maxsize, "token", dtype)


class LocalTeacher:
    def __init__(
        self, flags: LabelFlags, model: Any, source: HFSource, encoder: Encoder, in_step: dist.ProcessGroup | None
    ) -> None:
        """`model` is the stock one, or an `Engine` if it only replies.

        With `in_step`, the layers are sharded, and every rank of that gloo group must run them equally often.
        """
        self._flags, self._model, self._encoder, self._in_step = flags, model, encoder, in_step
        self._source, self._plan = source, source.plan
        self._tokenizer, self._stops = encoder.processor.tokenizer, end_tokens(source, encoder, with_eos=True)

    @torch.no_grad()
    def reply(self, rows: Sequence[Row]) -> None:
        """Adds a reply to each row's sample, which is a prompt."""
        items = []
        for row in rows:
            with row.failing():
                assert row.sample is not None
                if self._fits(item := encode_prompt(self._encoder, row, row.sample)):
                    items.append(item)
        for item, tokens in (self._by_engine if isinstance(self._model, Engine) else self._by_transformers)(items):
            has_ended = tokens[-1] in self._stops
            text = self._text(item, tokens[:-1] if has_ended else tokens)
            if text or self._encoder.template.end_token:
                item.row.sample, item.row.is_unended = with_reply(item.sample, text), not has_ended
            else:
                item.row.fail("gets an empty reply from the teacher, which leaves nothing to learn.")

    @torch.no_grad()
    def score(self, rows: Sequence[Row], k: int) -> None:
        """Gives each row the record of its `k` likeliest tokens."""
        items = []
        for row in rows:
            with row.failing():
                assert row.sample is not None
                nothing = np.zeros(0), np.zeros((0, k)), np.zeros((0, k)), np.zeros(0)
                key = sample_key(row.sample, self._encoder.train_on_prompt)
                row.record = Record(key, 0, *nothing)  # so that training knows it was skipped
                text = self._encoder.template.render(self._encoder.grounded(row.sample)).text
                item = EncodedRow(row, row.sample, text, self._encoder.encode(row.sample))
                if self._flags.replies.generate or self._fits(item):  # With a reply, the limit is the prompt's.
                    self._encoder.check_positions(item.encoded)
                    items.append(item)
        for batch, inputs in self._batches(items, "right"):
            states = self._hidden_states(inputs)  # [batch, longest, H]
            for place, item in enumerate(batch):
                ids = inputs["input_ids"][place][inputs["attention_mask"][place].bool()]
                with item.row.failing():
                    item.row.record = self._record(item, ids.cpu(), states[place], k)

    @property
    def _head(self) -> Any:
        return self._model.get_submodule(self._encoder.family.head.removeprefix("thinker."))

    def _by_engine(self, items: Sequence[EncodedRow]) -> Iterator[tuple[EncodedRow, list[int]]]:
        flags, by_row = self._flags, {item.row.number: item for item in items}
        setup = setup_of(self._encoder, compute_dtype(flags.local.bf16))

        def prompts() -> Iterator[Prompt]:
            for item in sorted(items, key=lambda item: -len(item.encoded)):  # Rows of like length then run together.
                with item.row.failing():
                    yield make_prompt(setup, item.row.number, item.sample, Layout())

        choose, most = choice_for(flags.replies, Greedy(self._source, "megamm label")), flags.replies.max_new_tokens
        for reply in self._model.generate(prompts(), choose, self._stops, most, flags.local.micro_batch_size):
            yield by_row[reply.key], reply.tokens

    def _by_transformers(self, items: Sequence[EncodedRow]) -> Iterator[tuple[EncodedRow, list[int]]]:
        for batch, inputs in self._batches(items, "left"):
            yield from zip(batch, self._generate(batch, inputs), strict=False)

    def _text(self, item: EncodedRow, tokens: list[int]) -> str:
        """Returns a reply with its special tokens, but for those that stand for media: no row can have them as text."""
        text = self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        for token in self._encoder.media_tokens:
            if token in text:
                item.row.notices += (f"the teacher wrote {token}, which stands for media, so the reply is without it",)
                text = text.replace(token, "")
        return text.removeprefix(item.space)

    def _fits(self, item: EncodedRow) -> bool:
        """Returns whether the item is within --seq-length. If not, its row fails."""
        if (most := self._flags.local.seq_length) and len(item.encoded) > most:
            remedies = "Raise --seq-length, lower --max-pixels, or shorten the row"
            item.row.fail(f"has {item.encoded.size}, more than --seq-length {most}. {remedies}.", "long")
        return item.row.fault is None

    def _batches(self, items: Sequence[EncodedRow], side: str) -> Iterator[tuple[list[EncodedRow], dict[str, Any]]]:
        """Yields batches with their inputs. A rank that has fewer than another gets some without items."""
        batches = list(in_batches(items, self._flags.local.micro_batch_size, self._encoder.family))
        if self._in_step is not None:
            most = torch.tensor(len(batches))
            dist.all_reduce(most, dist.ReduceOp.MAX, group=self._in_step)
            batches += [[]] * (int(most) - len(batches))
        for batch in batches:
            batch, inputs = model_inputs(self._encoder, batch, side)
            filler = {"input_ids": torch.tensor([self._stops[:1] * 2]), "attention_mask": torch.ones(1, 2).long()}
            if batch or self._in_step is not None:
                yield batch, on_device(inputs or filler, self._head.weight.device)

    def _generate(self, batch: Sequence[EncodedRow], inputs: dict[str, Any]) -> list[list[int]]:
        flags, rows = self._flags.replies, [item.row.number for item in batch]
        draw = RowSampler(flags, rows, inputs["input_ids"].device) if flags.temperature and batch else None
        most = flags.max_new_tokens if batch else 1
        return generate(self._model, inputs, self._encoder, self._stops, most, draw, self._in_step is not None)

    def _hidden_states(self, inputs: dict[str, Any]) -> torch.Tensor:
        """Returns what the head is given. It gets one token in their place, so that it makes no large logits."""
        taken = []

        def take(head: Any, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
            taken.append(arguments[0])
            return arguments[0][:, :1]

        with self._head.register_forward_pre_hook(take):
            self._model(**inputs, use_cache=False)
        return taken[0]

    def _record(self, item: EncodedRow, input_ids: torch.Tensor, hidden: torch.Tensor, k: int) -> Record:
        if not torch.equal(input_ids, item.encoded.input_ids):
            raise BadSample("is processed to other tokens than its media's headers give. Save the media again.")
        places = item.encoded.supervised.nonzero()[:, 0]
        weight = self._head.weight
        head = Head(weight, range(len(weight)), scale=self._plan.logit_scale, cap=self._plan.logit_cap)
        top = linear_top_k(hidden[places.to(hidden.device) - 1], head, k, self._flags.kd_temperature)
        if not top.logprobs.isfinite().all():
            raise BadSample("makes the teacher's logits NaN or infinite. Check its weights.")
        assert item.row.record is not None
        arrays = (x.cpu().numpy() for x in (input_ids[places], top.ids.int(), top.logprobs, top.tail))
        return Record(item.row.record.key, text_key(item.text), *arrays)
