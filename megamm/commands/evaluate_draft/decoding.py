"""Greedy decoding of one prompt by the stock target: plain, and speculative with a draft."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from megamm.models.layers.residual import tapping
from megamm.objectives.drafts.attention import CachedContext
from megamm.objectives.drafts.network import Draft

# Older releases of transformers roll back keys and values, but not linear attention's state.
ROLLS_BACK_STATES = hasattr(DynamicCache, "get_recurrent_states_to_keep")


@dataclass(frozen=True)
class Decoder:
    target: Any
    decoder: Any  # the target's language model
    head: torch.nn.Module
    draft: Draft
    stops: Sequence[int]

    @torch.no_grad()
    def plain(self, inputs: dict[str, Any], most: int) -> list[int]:
        """Returns the tokens of transformers' own loop, so that equal tokens prove something."""
        written = self.target.generate(
            **inputs,
            do_sample=False,
            use_cache=True,
            max_new_tokens=most,
            eos_token_id=list(self.stops),
            pad_token_id=self.stops[0],
        )
        return written[0, inputs["input_ids"].shape[1] :].tolist()

    @torch.no_grad()
    def speculative(self, inputs: dict[str, Any], positions: torch.Tensor, most: int) -> tuple[list[int], int]:
        """Returns the tokens, and the rounds that all but the first took. `positions` are the prompt's, [..., 1, S]."""
        spec, device, prompt = self.draft.spec, positions.device, positions.shape[-1]
        cache, attend, rounds = DynamicCache(config=self.decoder.config), CachedContext(spec), 0
        with tapping(self.decoder.layers, spec.taps) as taps:
            with self.head.register_forward_pre_hook(lambda head, args: args[0][:, -1:]):  # no logits of the prompt
                tokens = self._run(cache, inputs, positions).tolist()
            kept = {"recurrent_states_to_keep": spec.block_size} if ROLLS_BACK_STATES else {}
            cache.activate_past_recording(**kept)  # so that it can be rolled back
            new = prompt  # tokens that the target has seen and the draft has not
            while len(tokens) < most and tokens[-1] not in self.stops:
                anchor = prompt + len(tokens) - 1
                ids = torch.tensor([spec.mask_token_id, tokens[-1]], device=device)
                context = self.draft.context_of(torch.cat([taps[tap][0, :new] for tap in spec.taps], 1))
                places = torch.arange(anchor - new, anchor + 1, device=device)
                slots = self.draft(context, places[:-1], self.decoder.get_input_embeddings()(ids), places[-1:], attend)
                block = torch.cat([ids[1:], self.head(slots[1 : most - len(tokens)]).argmax(1)])

                ahead = positions[..., -1:] + len(tokens) + torch.arange(len(block), device=device)
                wanted = self._run(cache, {"input_ids": block[None]}, ahead)
                new = 1 + int((block[1:] == wanted[:-1]).cumprod(0).sum())
                cache.crop(new - len(block))
                rounds += 1
                for token in wanted[:new].tolist():
                    tokens.append(token)
                    if token in self.stops:
                        break
        return tokens, rounds

    def _run(self, cache: Any, inputs: dict[str, Any], positions: torch.Tensor) -> torch.Tensor:
        output = self.target(**inputs, position_ids=positions, use_cache=True, **{self._cache_argument: cache})
        return output.logits[0].argmax(1)

    @functools.cached_property
    def _cache_argument(self) -> str:
        """Returns the name of the cache's argument. Later releases of transformers warn of the old one."""
        return "cache" if "cache" in inspect.signature(self.target.forward).parameters else "past_key_values"
