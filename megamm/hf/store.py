"""What a Hugging Face folder and a Megatron checkpoint have in common: tensors under the published keys."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from megamm.storage import AnyPath

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Entry:
    """One tensor as an export lays it out."""

    key: str
    file: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    is_buffer: bool = field(default=False, compare=False)  # Such a tensor may be infinite, as a bound is.
    group: str = field(default="", compare=False)  # names the tensors that an export converts back together

    def to_json(self) -> dict[str, Any]:
        """Leaves out the fields that have their defaults."""
        return {name: value for name, value in vars(self).items() if value or name == "shape"}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Entry":
        usual = fields["key"], fields["file"], tuple(fields["shape"]), fields["dtype"]
        return cls(*usual, fields.get("is_buffer", False), fields.get("group", ""))


class TensorStore(Protocol):
    entries: list[Entry]  # file by file

    @property
    def folder(self) -> AnyPath: ...

    def read(self, key: str, box: tuple[slice, ...] = ()) -> torch.Tensor:
        """Returns the whole tensor, or only `box` of it. Its dtype may be another than its entry's."""
