"""Notes FSDP's collectives as torch.distributed gets them, among the starts of the layers' own work."""

import contextlib
import functools
import inspect
import json
import re
from unittest import mock

import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from transformers.modeling_layers import GradientCheckpointingLayer

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

_KINDS = {
    **dict.fromkeys(("all_gather_single", "all_gather_into_tensor"), "gather"),
    **dict.fromkeys(("reduce_scatter_single", "reduce_scatter_tensor"), "scatter"),
    "all_reduce": "across replicas",
}


class FsdpLog(Callback):
    """Writes each step's events, as [kind, unit]. A unit is "root", "blocks.0", "layers.1" or "layers.1 experts"."""

    def __init__(self, folder):
        self._folder, self._steps, self._patches = folder, [], contextlib.ExitStack()

    def read(self, rank):
        return [list(map(tuple, step)) for step in json.loads((self._folder / f"fsdp{rank}.json").read_text())]

    def on_train_step_start(self, context):
        self._steps.append([])
        for name, kind in _KINDS.items():
            if hasattr(dist, name):
                noting = functools.partial(self._collective, kind, getattr(dist, name))
                self._patches.enter_context(mock.patch.object(dist, name, noting))
        for name, layer in unwrap_model(context.model[0]).hf.named_modules():
            if isinstance(layer, GradientCheckpointingLayer):
                before, after = (functools.partial(hook, _unit(name)) for hook in (self._before, self._after))
                self._patches.enter_context(layer.register_forward_pre_hook(before))
                self._patches.enter_context(layer.register_forward_hook(after))

    def on_train_step_end(self, context):
        self._patches.close()
        (self._folder / f"fsdp{dist.get_rank()}.json").write_text(json.dumps(self._steps))

    def _before(self, unit, layer, args):
        self._steps[-1].append(("forward", unit))

    def _after(self, unit, layer, args, output):
        if (states := output[-1] if isinstance(output, tuple) else output).requires_grad:
            states.register_hook(lambda grad: self._steps[-1].append(("backward", unit)))

    def _collective(self, kind, stock, *args, **kwargs):
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), FSDPParamGroup):
            frame = frame.f_back
        if frame:
            names = [one._param_fqn for one in frame.f_locals["self"].fsdp_params]
            (unit,) = set(map(_unit, names))
            self._steps[-1].append((kind, f"{unit} experts" if all(".experts." in x for x in names) else unit))
        return stock(*args, **kwargs)


def _unit(name):
    found = re.search(r"(blocks|layers)\.\d+", name)
    return found[0] if found else "root"
