"""What the layers remember of the rows that are being generated: keys and values, and linear attention's state."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from megamm.kernels.scores import ScoreRule
from megamm.kernels.upload import upload
from megamm.parallel.token_split import TokenSplit, split_tokens

_GROWTH = 128  # tokens by which the room for keys grows
_ALIGNMENT = 16  # of the keys that are read. CUDA's kernels would copy a mask of another width.
_NO_PROMPTS = TokenSplit((), 0, 0, (), torch.arange(0))


class Cache:
    """Each row has a slot. Those in use are always the first, so that a kernel reads them as one view.

    A forward pass holds the new prompts, then one token of each running row, then padding.
    """

    def __init__(self, slots: int, device: torch.device) -> None:
        self._slots, self._device = slots, device
        self._tensors: list[torch.Tensor] = []  # each [slots, ...], in the order in which a pass asks for them
        self._lengths: list[int] = []  # the tokens that each slot has seen
        self._room = 0

    def begin_pass(self, prompts: Sequence[int], width: int) -> None:
        """Gives the next slots to prompts of those lengths. The pass has `width` rows."""
        earlier = torch.tensor(self._lengths, dtype=torch.long)
        self.running, self.prompt_tokens = len(earlier), sum(prompts)
        self.split = split_tokens(prompts, 0, 1) if prompts else _NO_PROMPTS
        self._keys_read = _rounded_up(max(self._lengths, default=0) + 1, _ALIGNMENT)
        self._lengths = [*(length + 1 for length in self._lengths), *prompts]
        self._room = max(self._room, room_for(max(self._lengths, default=1)))

        places = torch.cat([*map(torch.arange, prompts), earlier])
        slots = [torch.full((length,), slot) for slot, length in enumerate(prompts, self.running)]
        self.places = upload(F.pad(places, (0, width - len(places))), self._device)  # [S]: each token's, in its row
        self._slot_of = upload(torch.cat([*slots, torch.arange(self.running)]), self._device)
        self._asked = 0
        self._masks: dict[tuple[int | None, int | None], torch.Tensor] = {}

    def release(self, slot: int) -> None:
        """Forgets a row. The last one takes its slot."""
        last = len(self._lengths) - 1
        if slot != last:
            for tensor in self._tensors:
                tensor[slot].copy_(tensor[last])
        self._lengths[slot] = self._lengths[last]
        self._lengths.pop()

    def state(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Returns the pass's next tensor, [slots in use, *shape]. It keeps its values where `shape` has grown."""
        number, self._asked = self._asked, self._asked + 1
        if number == len(self._tensors):
            self._tensors.append(torch.zeros(self._slots, *shape, dtype=dtype, device=self._device))
        elif missing := shape[-2] - self._tensors[number].shape[-2]:
            self._tensors[number] = F.pad(self._tensors[number], (0, 0, 0, missing))
        return self._tensors[number][: len(self._lengths)]

    def parts(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the prompts' rows of [S, ...], and the running rows'."""
        return x[: self.prompt_tokens], x[self.prompt_tokens : self.prompt_tokens + self.running]

    def joined(self, outputs: Sequence[torch.Tensor], shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
        """Undoes `parts`, with zeros for the padding. Each row has that `shape`."""
        padding = len(self.places) - self.prompt_tokens - self.running
        if len(outputs) == 1 and not padding:
            return outputs[0].contiguous()
        return torch.cat([*outputs, like.new_zeros(padding, *shape)])

    def attend(
        self,
        over_prompts: Callable[..., torch.Tensor],
        rule: ScoreRule,
        window: int | None,
        chunk: int | None,
        query: torch.Tensor,  # [S, heads, head_dim]
        key: torch.Tensor,
        value: torch.Tensor,
    ) -> torch.Tensor:
        """Stores the keys and values. The prompts attend as in training, and the running rows to all that is stored."""
        tokens, stored, outputs = len(self._slot_of), [], []
        for new in (key, value):
            held = self.state((new.shape[1], self._room, new.shape[2]), new.dtype)
            held.transpose(1, 2).index_put_((self._slot_of, self.places[:tokens]), new[:tokens])
            stored.append(held[: self.running, :, : self._keys_read])
        of_prompts, of_running = zip(*map(self.parts, (query, key, value)), strict=True)
        if self.prompt_tokens:
            outputs.append(over_prompts(*of_prompts))
        if self.running:
            outputs.append(_attend_once(of_running[0], stored[0], stored[1], self._mask(window, chunk, query), rule))
        return self.joined(outputs, (query.shape[1], value.shape[2]), query)

    def _mask(self, window: int | None, chunk: int | None, like: torch.Tensor) -> torch.Tensor:
        """Returns [running rows, 1, 1, keys], to be added to the scores."""
        if (window, chunk) not in self._masks:
            places, keys = self.parts(self.places)[1][:, None], torch.arange(self._keys_read, device=self._device)
            hidden = keys > places
            if window is not None:
                hidden |= keys <= places - window
            if chunk is not None:
                hidden |= keys < places // chunk * chunk
            self._masks[window, chunk] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)[:, None, None]
        return self._masks[window, chunk]


def room_for(tokens: int) -> int:
    """Returns the tokens that each slot has room for, once a row has that many."""
    return _rounded_up(tokens, _GROWTH)


def _attend_once(
    query: torch.Tensor,  # [rows, heads, head_dim]
    keys: torch.Tensor,  # [rows, key heads, keys, head_dim]
    values: torch.Tensor,
    mask: torch.Tensor,
    rule: ScoreRule,
) -> torch.Tensor:
    """The heads that share a key head stand as that head's queries, so its keys are read once and not repeated."""
    query = query.contiguous().unflatten(1, (keys.shape[1], -1))
    if rule.cap is None and rule.sinks is None:
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=rule.scale).flatten(1, 2)
    scores = (query @ keys.mT).float() * rule.scale
    if rule.cap is not None:
        scores = (scores / rule.cap).tanh() * rule.cap
    scores = scores + mask
    if rule.sinks is not None:
        sinks = rule.sinks.float().view(keys.shape[1], -1, 1).expand(len(query), -1, -1, -1)
        scores = torch.cat([scores, sinks], -1)
    return (scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values).flatten(1, 2)


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
