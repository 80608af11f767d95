"""Megatron's `torch_dist` checkpoint format, with two things that its own strategies lack.

Megatron writes in the background only through nvidia-resiliency-ext, and reads the checkpoint's index with a
plain `pickle.load`, which runs whatever the file says.
"""

import contextlib
import functools
import io
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as index_types

from megamm.storage import AnyPath, RemotePath

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies import torch as strategies
from megatron.core.dist_checkpointing.strategies.checkpointable import CheckpointableShardedTensor

_INDEX = "torch.distributed.checkpoint.metadata"
_INDEX_CLASSES = {
    *((_INDEX, name) for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties")),
    *((_INDEX, f"{kind}StorageMetadata") for kind in ("Tensor", "Chunk", "Bytes")),
    (_INDEX, "_MEM_FORMAT_ENCODING"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("torch", "Size"),
    *((module, "PosixPath") for module in ("pathlib", "pathlib._local")),
    *(("torch", name) for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
}


def sharded(key: str, data: torch.Tensor, offsets: tuple[int, ...], whole: tuple[int, ...]) -> ShardedTensor:
    """Describes one box of a tensor. With no axis fragmentations, Megatron accepts boxes that form no regular grid."""
    return ShardedTensor(key, data, data.dtype, tuple(data.shape), whole, offsets, axis_fragmentations=None)


class _Deferred(strategies.TorchDistSaveShardedStrategy):
    def save(self, sharded_state_dict: Any, checkpoint_dir: Path) -> None:
        by_key, _, _ = strategies._replace_state_dict_keys_with_sharded_keys(sharded_state_dict, True)
        self.state = strategies.mcore_to_pyt_state_dict(by_key, False)


def prepare_write(
    state: dict[str, Any], folder: Path, group: dist.ProcessGroup, fetch: Callable[[str], torch.Tensor] | None = None
) -> Callable[[], object]:
    """Returns a function that writes and uses only `group`, so a thread can run it. Every rank must call both.

    With `fetch`, the tensors in `state` are placeholders, and each is fetched when its turn comes.
    """
    strategy = _Deferred()
    # torch checks that the boxes cover each tensor exactly once; Megatron's check skips irregular ones.
    dist_checkpointing.save(state, str(folder), strategy, validate_access_integrity=False)

    class FetchingPlanner(strategies.MCoreSavePlanner):
        def transform_object(self, item: Any, value: Any) -> Any:
            return fetch(item.index.fqn) if fetch and isinstance(value, torch.Tensor) else value

    # The writer holds on to a file's tensors until the file is complete.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=fetch is None, per_thread_copy_ahead=0)
    planner = FetchingPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    return functools.partial(dcp.save, strategy.state, storage_writer=writer, planner=planner, process_group=group)


class _TensorProperties(index_types.TensorProperties):
    """Reads those of any torch. Newer ones add the strides, which no reading here needs and on which 2.11 fails."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[:5])


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _INDEX_CLASSES:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint index does")
        if name == "TensorProperties":
            return _TensorProperties
        return super().find_class(module, name)


class _Objects:
    """What torch's reader asks of a file system, for a folder behind a URL. Each stored box is one ranged read."""

    def __init__(self, folder: RemotePath) -> None:
        self._open = functools.cache(lambda name: (folder / name).pinned())

    def concat_path(self, folder: object, name: str) -> str:
        return name

    def create_stream(self, name: str, mode: str) -> contextlib.nullcontext[RemotePath]:
        return contextlib.nullcontext(self._open(name))

    @staticmethod
    def slice_file(file: RemotePath, place: Any) -> io.BytesIO:
        return io.BytesIO(file.read_range(place.offset, place.offset + place.length))


class Reader(dcp.FileSystemReader):
    """Reads boxes of tensors in any process, without a process group."""

    def __init__(self, folder: AnyPath) -> None:
        super().__init__(folder if isinstance(folder, Path) else Path())
        if isinstance(folder, RemotePath):
            vars(self).update(fs=_Objects(folder), _slice_file=_Objects.slice_file)
        with (folder / ".metadata").open("rb") as file:
            self._index = _IndexUnpickler(file).load()
        if any(Path(place.relative_path).name != place.relative_path for place in self._index.storage_data.values()):
            raise pickle.UnpicklingError("it names a file outside the checkpoint")
        entries = self._index.state_dict_metadata.items()
        self.tensors = {key: entry for key, entry in entries if isinstance(entry, index_types.TensorStorageMetadata)}

    def read_metadata(self, *args: Any, **kwargs: Any) -> index_types.Metadata:
        return self._index

    def read(self, key: str, box: tuple[slice, ...] = ()) -> torch.Tensor:
        whole = tuple(self.tensors[key].size)
        box = box or tuple(slice(0, size) for size in whole)
        data = torch.empty([part.stop - part.start for part in box], dtype=self.tensors[key].properties.dtype)
        target = CheckpointableShardedTensor.from_sh_ten(sharded(key, data, tuple(p.start for p in box), whole))
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with warnings.catch_warnings(action="ignore"):  # that it runs in one process, which is meant
            dcp.load({key: target}, storage_reader=self, planner=planner, no_dist=True)
        return data
