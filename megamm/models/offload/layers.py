"""Takes what each call of a layer saves, by saved-tensor hooks, and has it copied in time.

A layer's tensors leave while the next layer runs, and come back during that layer's backward pass.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from megamm.config import Config
from megamm.models.offload.copier import Copier, Movable, copier_of
from megamm.models.stage import Stage


def offload_activations(stage: Stage, layers: Sequence[nn.Module], config: Config, device: torch.device) -> None:
    """Call it after recomputation is set up. Of a recomputed run of `layers`, only the last call saves anything."""
    if not config.offload.layers or device.type == "meta":  # `megamm plan` works the saving out itself.
        return
    offloader = Offloader(copier_of(device), config.offload.least_values)
    for block in stage.trained_tower_blocks():
        offloader.surround(block, moves=True)
    moved, kept = config.offload.divide(layers, config.recompute, stage.post_process)
    for run in moved:
        offloader.surround(run[-1], moves=True)
    for run in kept[:1]:
        offloader.surround(run[-1], moves=False)


class Offloader:
    """Serves the layers of one chunk of the pipeline, whose micro-batches each go backward as they came forward."""

    def __init__(self, copier: Copier, least_values: int) -> None:
        self._copier, self._least_values = copier, max(least_values, 1)
        self._latest: weakref.ref[_Call] | None = None
        self._known = weakref.WeakValueDictionary[tuple[StorageWeakRef, int], Movable]()  # by storage and version

    def surround(self, layer: nn.Module, moves: bool) -> None:
        """A layer that `moves` nothing still frees the tensors of the one before it, and calls them back."""
        layer.forward = functools.partial(self._forward, layer.forward, layer, moves)

    def _forward(self, stock: Callable[..., Any], layer: nn.Module, moves: bool, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return stock(*args, **kwargs)
        call = _Call(self._copier)
        with torch.autograd.graph.saved_tensors_hooks(call.pack, _Saved.unpack):
            output = stock(*args, **kwargs)
        if saved := call.take_saved():
            self._copier.wait()
            call.before, self._latest = self._latest, weakref.ref(call)
            if moves:
                self._send(call, saved, layer)
        return output

    def _send(self, call: "_Call", saved: list["_Saved"], layer: nn.Module) -> None:
        weights = {StorageWeakRef(x.untyped_storage()) for x in itertools.chain(layer.parameters(), layer.buffers())}
        new = []
        for one in saved:
            if not self._is_worth_moving(one) or (storage := StorageWeakRef(one.tensor.untyped_storage())) in weights:
                continue
            if (movable := self._known.get(key := (storage, one.tensor._version))) is None:
                movable = self._known[key] = Movable(one.tensor)
                new.append(movable)
            one.hand_to(movable)
            call.storages.add(movable)
        self._copier.send(new)

    def _is_worth_moving(self, saved: "_Saved") -> bool:
        """Goes by the storage, which a small view would keep on the device. FSDP and a regather leave an empty one."""
        tensor = saved.tensor
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_conj()
        if saved.is_parameter or not is_plain or tensor.device.type != self._copier.device.type:
            return False
        return tensor.untyped_storage().nbytes() >= self._least_values * tensor.element_size()


class _Call:
    """One call of a layer. It lives as long as autograd keeps anything that the call saved."""

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._saved: list[weakref.ref[_Saved]] = []
        self.storages: set[Movable] = set()  # until they are back
        self.before: weakref.ref[_Call] | None = None  # the call whose backward pass follows this one's

    def pack(self, tensor: torch.Tensor) -> "_Saved":
        saved = _Saved(self, tensor)
        self._saved.append(weakref.ref(saved))
        return saved

    def take_saved(self) -> list["_Saved"]:
        references, self._saved = self._saved, []
        return [saved for reference in references if (saved := reference()) is not None]

    def bring_back(self) -> None:
        """Acts once, when the call's backward pass first needs a tensor."""
        if not self.storages and self.before is None:
            return
        self._copier.fetch(self.storages)
        self._copier.wait()
        if self.before is not None and (before := self.before()) is not None:
            self._copier.fetch(before.storages)
        self.storages, self.before = set(), None


class _Saved:
    """What autograd keeps in place of a tensor: the tensor itself, or its place in a `Movable`."""

    def __init__(self, call: _Call, tensor: torch.Tensor) -> None:
        self._call = call
        self._movable: Movable | None = None
        self.is_parameter = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        self.tensor: Any = tensor.detach()  # or a saved output would hold the node that holds it

    def hand_to(self, movable: Movable) -> None:
        self._dtype, self._place = (
            self.tensor.dtype,
            (self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()),
        )
        self._movable, self.tensor = movable, None

    def unpack(self) -> torch.Tensor:
        self._call.bring_back()
        if self._movable is None:
            return self.tensor
        return self._movable.on_device.view(self._dtype).as_strided(*self._place)
