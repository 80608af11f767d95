"""One pipeline stage of a model that trains through its own `forward`.

The first stage holds every parameter outside the layers and the head, and traces each sample. Every stage then runs
its layers of those traces. The last one scores the head's input, as any stage does.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from megamm.data.batch import Batch
from megamm.data.model_inputs import ProcessedSamples
from megamm.losses.head import Head
from megamm.losses.head_slices import NOTHING
from megamm.models.lora.token_rows import weight_with_rows
from megamm.models.outputs import Outputs, Scores
from megamm.models.own_forward import transport
from megamm.models.own_forward.architecture import OwnForwardArchitecture
from megamm.models.own_forward.lockstep import Around, run_layers
from megamm.models.own_forward.routers import count_fillers, watching
from megamm.models.own_forward.shared_weights import lend
from megamm.models.own_forward.trace import Trace, trace_forward
from megamm.models.stage import Stage
from megamm.models.streams import HIDDEN
from megamm.parallel.pieces import Piece, piece_of

_BIAS_COLUMNS = 8  # One would do, but would leave the head's matmul unaligned.


class OwnForwardStage(Stage):
    architecture: OwnForwardArchitecture
    device: torch.device  # `build_own_forward_stage` sets it.

    def forward(self, batch: Batch) -> Scores | torch.Tensor:
        around = functools.partial(watching, self.routing, batch, self.layout.cp)
        with self._random_alike():
            if self.pre_process:
                traces = self._traced(batch, around)
                thread = torch.zeros((), device=self.device, requires_grad=True)
                shared = [self.hf.get_parameter(names[0]) for names in self.architecture.shared_slots]
            else:
                assert self.input_tensor is not None
                traces, thread, shared = transport.split(self.input_tensor)
                lend(self.hf, self.architecture.shared_slots, shared)
            if self.architecture.proven.defers_layers:
                thread = run_layers(traces, self.hf_layers, self.layers, thread, around)
            if not self.post_process:
                return transport.join((traces, thread, shared), self.config.params_dtype, self.device)
            hidden = self._for_the_head([trace.finish() for trace in traces], batch, thread)
        return self.score(Outputs(self, batch, {HIDDEN: hidden}))

    @property
    def hf_layers(self) -> Any:
        return self.hf.get_submodule(self.architecture.layers)

    def _traced(self, batch: Batch, around: Around) -> list[Trace]:
        def placed(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.device, self.config.params_dtype if tensor.is_floating_point() else None)

        samples, tuples = batch.part(ProcessedSamples), self.architecture.proven.tuples
        assert samples is not None
        layers, tuples = ([], {}) if isinstance(tuples, str) else (list(self.hf_layers), tuples)
        head, groups = self.hf.get_submodule(self.architecture.head), self.pg_collection
        fillers = [self.architecture.proven.filler] * count_fillers(len(samples.inputs), groups.ep, self.device)
        traces = []
        for number, inputs in enumerate([*samples.inputs, *fillers]):
            with around(number):  # for layers that are not put off
                traces.append(trace_forward(self.hf, tree_map_only(torch.Tensor, placed, inputs), head, layers, tuples))
        return traces

    def _for_the_head(self, outputs: list[torch.Tensor], batch: Batch, thread: torch.Tensor) -> torch.Tensor:
        """Returns [1, S, H] for this rank's tokens. A model may have put rows of its own before a sample's."""
        dtype, lengths = self.config.params_dtype, batch.split.lengths
        thread = sum((0 * filler.sum() for filler in outputs[int(batch.work.samples) :]), thread)
        outputs = outputs[: int(batch.work.samples)] or [thread.new_zeros(1, 1, self.architecture.sizes.hidden)]
        if any(output.shape[1] < length for output, length in zip(outputs, lengths, strict=True)):
            raise RuntimeError("the model's `forward` drops tokens, so its logits cannot be matched with the labels")
        own = batch.split.local([output[0, -length:].T for output, length in zip(outputs, lengths, strict=True)])
        hidden = own.T.to(dtype)[None] + thread.to(dtype)
        if self._bias is not None:
            hidden = F.pad(hidden, (0, _BIAS_COLUMNS), value=1)
        if hidden.requires_grad and self.layout.tp.size > 1:  # Each has the whole head, and their gradients are summed.
            hidden.register_hook(lambda grad: grad / self.layout.tp.size)
        return hidden

    @property
    def head(self) -> Head:
        """A bias is a further column of the weight, which meets a one in the hidden states."""
        rule = self.architecture.proven.logits
        weight = weight_with_rows(self.hf.get_submodule(self.architecture.head_table))
        if (bias := self._bias) is not None:
            weight = torch.cat([weight, F.pad(bias[:, None], (0, _BIAS_COLUMNS - 1))], 1)
        return Head(weight, range(rule.width), scale=rule.scale, cap=rule.cap)

    @property
    def _bias(self) -> torch.Tensor | None:
        head, barred = self.hf.get_submodule(self.architecture.head), self.architecture.proven.logits.barred
        if not barred:
            return head.bias
        bias = head.weight.new_zeros(head.out_features) if head.bias is None else head.bias
        return bias.index_fill(0, torch.tensor(barred, device=self.device), NOTHING)

    @contextlib.contextmanager
    def _random_alike(self) -> Iterator[None]:
        """Tensor- and context-parallel ranks repeat some of each other's work, and must drop the same values in it."""
        group = self.pg_collection.tp_cp
        if group.size() == 1 or self.device.type == "meta":
            yield
            return
        seed = torch.randint(2**62, (1,), device=self.device)
        dist.broadcast(seed, group=group, group_src=0)
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.default_generator.manual_seed(int(seed))
            if self.device.type == "cuda":
                torch.cuda.manual_seed(int(seed))
            yield

    @functools.cached_property
    def tower_parameters(self) -> list[nn.Parameter]:
        """All outside the layers, since a micro-batch may leave out any of them."""
        in_layers = set(self.hf_layers.parameters())
        return [parameter for parameter in self.hf.parameters() if parameter not in in_layers]

    def pieces(self) -> dict[str, list[Piece]]:
        first_names = {tensor: name for name, tensor in reversed(self.hf.state_dict(keep_vars=True).items())}
        return {name: piece_of(tensor, self.cuts.get(name)) for tensor, name in first_names.items()}

    def train(self, mode: bool = True) -> Self:
        """Batch normalisation and its like keep their statistics, which would otherwise differ from rank to rank."""
        super().train(mode)
        for module in self.hf.modules():
            if type(module).__name__ in self.architecture.proven.changing:
                module.training = False
            elif self.architecture.proven.rewrites_weights and isinstance(module, PreTrainedModel):
                module.training = True  # or a checkpoint after a validation would hold other weights
        return self
