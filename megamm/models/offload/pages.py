"""Pinned memory in pages of one size, which serve tensors of any size and are never given back.

torch's own allocator would round each tensor up to a power of two, and keep a set of blocks for each such size.
"""

from typing import NamedTuple

import torch

PAGE_BYTES = 2**25
_ALIGNMENT = 512


class _Lease:
    """Returns a page to its pool when the last piece of it has gone."""

    def __init__(self, page: torch.Tensor, free: list[torch.Tensor]) -> None:
        self.page, self._free = page, free

    def __del__(self) -> None:
        self._free.append(self.page)


class HostPiece(NamedTuple):
    data: torch.Tensor  # uint8
    lease: _Lease


class PagePool:
    """A page is reused without a wait, so all copies to and from it must be on one stream."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._free: list[torch.Tensor] = []
        self._open: _Lease | None = None
        self._used = 0  # of the open page

    def take(self, size: int) -> list[HostPiece]:
        """Returns pieces of that many bytes in all."""
        pieces = []
        while size:
            if self._open is None or self._used == PAGE_BYTES:
                self._open = None  # It may be free itself.
                self._open, self._used = _Lease(self._free_page(), self._free), 0
            length = min(size, PAGE_BYTES - self._used)
            pieces.append(HostPiece(self._open.page[self._used : self._used + length], self._open))
            self._used += -(-length // _ALIGNMENT) * _ALIGNMENT
            size -= length
        return pieces

    def _free_page(self) -> torch.Tensor:
        if self._free:
            return self._free.pop()
        return torch.empty(PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
