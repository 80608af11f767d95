"""Holds each way of running a model to its own `forward`, on a narrow random copy, before anything trains."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from megamm.data.encoding.whole_sample import TEXT, Calling, Callings, ModelInputs, WholeSampleEncoder
from megamm.errors import UserError
from megamm.families.mixtures import is_experts
from megamm.families.remembering import describe_config, describe_processor, remembered
from megamm.models.layers.experts import prepare_experts
from megamm.models.own_forward import transport
from megamm.models.own_forward.architecture import OwnForwardArchitecture
from megamm.models.own_forward.lockstep import run_layers, take_packs
from megamm.models.own_forward.rung import LogitRule, Rung
from megamm.models.own_forward.trace import Trace, Untraceable, trace_forward
from megamm.models.own_forward.trial.layers import Seen, find_shared_blocks, find_token_cuts, watch_layers
from megamm.models.own_forward.trial.logits import find_logit_rule
from megamm.models.own_forward.trial.narrow_copy import agree, describe, narrow_config, random_copy
from megamm.models.own_forward.trial.samples import try_kinds
from megamm.parallel.layout import Layout


@remembered(lambda model, processor: (describe_config(model.config), describe_processor(processor)))
def prove_rung(model: OwnForwardArchitecture, processor: Any) -> Rung:
    """Call it under `trial_conditions`. A `UserError` says why the model does not train at all."""
    try:
        return _Trial(model).run(processor)
    except UserError:
        raise
    except Exception as error:  # A model that departs from the conventions may fail in any way.
        raise UserError(f"a small copy of it fails ({describe(error)})") from error


class _Trial:
    def __init__(self, model: OwnForwardArchitecture) -> None:
        self._model = model
        self._small = random_copy(narrow_config(model.config, model.skeleton.num_parameters())).eval()
        self._head = self._small.get_submodule(model.family.head)
        self._layers = list(self._small.get_submodule(model.layers))

    def run(self, processor: Any) -> Rung:
        model = self._model
        versions = [parameter._version for parameter in self._small.parameters()]
        callings, samples = self._find_samples(processor)
        rewrites = versions != [parameter._version for parameter in self._small.parameters()]
        logits = find_logit_rule(self._small, model.skeleton, model.family.head, _in_fp32(samples[0]))
        unread = self._unread_token(samples[0], logits)
        lengths: set[int] = set()
        seen = watch_layers(self._layers, lambda: lengths.update(self._hidden(one).shape[1] for one in samples))
        blocks, cuts = find_shared_blocks(seen, self._small.config), find_token_cuts(seen, lengths)
        changing, uneven = self._changing(samples), _uneven_experts(seen, len(samples))
        dispatches = self._try_dispatching(samples)
        tuples = self._try_deferring(samples, seen)
        return Rung(callings, logits, changing, rewrites, tuples, blocks, cuts, dispatches, uneven, unread, samples[0])

    def _find_samples(self, processor: Any) -> tuple[Callings, list[ModelInputs]]:
        if not hasattr(processor, "apply_chat_template"):  # `megamm plan` may have only a config.
            return {TEXT: Calling()}, [{"input_ids": torch.randint(10, 60, (1, length))} for length in (37, 45)]
        model = self._model
        encoder = WholeSampleEncoder((processor, model.family, model.skeleton), {}, logits=self._head.out_features)
        callings, samples = try_kinds(encoder, self._hidden, self._in_towers)
        reasons = [reason for kind, reason in callings.items() if isinstance(reason, str) and kind != TEXT]
        if not samples or (reasons and len(reasons) == len(callings) - 1):  # It takes none of the media that it is for.
            raise UserError(str([*reasons, callings[TEXT]][0]))
        return callings, samples

    def _trace(self, inputs: ModelInputs, layers: Sequence[nn.Module] = (), tuples: Any = None) -> Trace:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # Some towers add noise even in evaluation.
            return trace_forward(self._small, _in_fp32(inputs), self._head, layers, tuples or {})

    def _hidden(self, inputs: ModelInputs) -> torch.Tensor:
        return self._trace(inputs).finish()

    def _in_towers(self, inputs: ModelInputs) -> torch.Tensor:
        sums = [torch.zeros(())]

        def note(module: nn.Module, args: Any, output: Any) -> None:
            if torch.is_tensor(output) and output.is_floating_point():
                sums.append(output.sum())

        with contextlib.ExitStack() as hooks:
            for name, module in self._small.named_modules():
                if self._model.family.component_of(name) in ("vision", "audio"):
                    hooks.enter_context(module.register_forward_hook(note))
            self._hidden(inputs)
        return torch.stack(sums)

    def _unread_token(self, inputs: ModelInputs, logits: LogitRule) -> int | None:
        """Returns an added token that has no logit, or whose row of the embedding the model does not read."""
        added, table = self._model.added_rows, self._small.get_submodule(self._model.embedding).weight
        for token in {*added[:1], *added[-1:]}:
            ids = inputs["input_ids"].clone()
            ids[0, -2] = token
            try:
                before = self._hidden(inputs | {"input_ids": ids})
                table[token] += torch.randn_like(table[token])
                if torch.equal(before, self._hidden(inputs | {"input_ids": ids})):
                    return token
            except (IndexError, RuntimeError):  # It looks such an id up in a table for media, say.
                return token
        return next((token for token in added if token >= logits.width or token in logits.barred), None)

    def _changing(self, samples: Sequence[ModelInputs]) -> frozenset[str]:
        """Returns the classes of the modules that keep statistics, or write to a saved buffer as they train."""
        small = self._small
        kinds = {type(x).__name__ for x in small.modules() if isinstance(x, nn.modules.batchnorm._BatchNorm)}
        saved = small.state_dict().keys()
        if before := {name: buffer.clone() for name, buffer in small.named_buffers() if name in saved}:
            for module in small.modules():
                module.training = type(module).__name__ not in kinds
            for inputs in samples:
                self._hidden(inputs)
            small.eval()
        changed = (name for name, buffer in before.items() if not torch.equal(buffer, small.get_buffer(name)))
        return frozenset(kinds | {type(small.get_submodule(name.rpartition(".")[0])).__name__ for name in changed})

    def _try_dispatching(self, samples: Sequence[ModelInputs]) -> bool:
        """Says whether megamm's loop over the experts gives what the model's own does."""
        if not self._model.mixtures:
            return True
        wanted, other = list(map(self._hidden, samples)), copy.copy(self)
        other._small = copy.deepcopy(self._small)
        other._head = other._small.get_submodule(self._model.family.head)
        alone: Any = SimpleNamespace(size=lambda: 1)
        try:
            prepare_experts(other._small, self._model.family, alone, Layout())
            return all(map(agree, map(other._hidden, samples), wanted))
        except Exception:  # They take other arguments than transformers' interface has, say.
            return False

    def _try_deferring(self, samples: Sequence[ModelInputs], seen: Sequence[Seen]) -> dict[str, int] | str:
        """Runs the samples as one pack, with each layer on a stage of its own. It leaves the layers changed."""
        tuples = {type(one.module).__name__: len(one.output) for one in seen if isinstance(one.output, tuple)}
        for name, parameter in self._small.named_parameters():  # A tower's backward pass does not differ.
            if self._model.family.component_of(name) in ("vision", "audio"):
                parameter.requires_grad_(False)
        for module in self._small.modules():
            if isinstance(module, nn.Embedding):  # The vocabulary is not narrowed, so a whole gradient would be large.
                module.sparse = True
        with torch.enable_grad():
            wanted = self._with_gradients(list(map(self._hidden, samples)))
            try:
                ours = self._with_gradients(self._in_stages(samples, tuples))
            except Untraceable as error:
                return str(error)
            except Exception as error:  # Such as an argument that cannot be sent.
                return f"its layers cannot be run apart from its `forward` ({describe(error)})"
        return tuples if all(map(agree, ours, wanted)) else "its layers give other numbers apart from its `forward`"

    def _in_stages(self, samples: Sequence[ModelInputs], tuples: dict[str, int]) -> list[torch.Tensor]:
        traces, thread = [self._trace(inputs, self._layers, tuples) for inputs in samples], torch.zeros(())
        for number, layer in enumerate(self._layers):
            take_packs(layer)
            thread = run_layers(traces, self._layers, [number], thread)
            traces, thread = transport.split(transport.join((traces, thread), torch.bfloat16, thread.device))
        return [trace.finish() for trace in traces]

    def _with_gradients(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the outputs, and then all gradients of a fixed function of them as one tensor."""
        total = sum((x * torch.arange(x.numel()).view_as(x).sin()).sum() for x in outputs)
        trained = [parameter for parameter in self._small.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(total, trained, materialize_grads=True)  # type: ignore[arg-type]
        values = [x.coalesce().values() if x.is_sparse else x for x in gradients]
        return [*(x.detach() for x in outputs), torch.cat([x.flatten() for x in values])]


def _uneven_experts(seen: Sequence[Seen], samples: int) -> str | None:
    """A layer may leave out its last modules of experts, which `keep_in_step` then calls."""
    layers = [layer.module for layer in seen if any(map(is_experts, layer.module.modules()))]
    held = (list(filter(is_experts, layer.module.modules())) for layer in seen)
    called = ([one.module for one in layer.inner if is_experts(one.module)] for layer in seen)
    are_in_order = all(some == every[: len(some)] for some, every in zip(called, held, strict=True))
    if not are_in_order or layers != layers[: len(layers) // samples] * samples:
        return "which of its experts' modules run depends on a sample's media, so ranks would wait for each other"
    return None


_in_fp32 = functools.partial(tree_map_only, torch.Tensor, lambda x: x.float() if x.is_floating_point() else x)
