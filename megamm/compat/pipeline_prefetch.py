"""Lets an interleaved pipeline receive ahead while it fills and drains, though its tensors differ in shape.

Megatron starts to receive the next micro-batch before it queues this one. The host would wait there for a shape that
the neighbour does not know yet, and the stages would take turns. So the receive is queued after this micro-batch, on
an idle stream, where it does not wait for it. The device gets its transfers in Megatron's order.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from megatron.core.pipeline_parallel import p2p_communication
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

_FORWARD, _BACKWARD = P2PCommunicator.send_forward_recv_forward, P2PCommunicator.send_backward_recv_backward
_NOTHING = dict.fromkeys(("tensor_send_next", "tensor_send_prev", "tensor_recv_prev", "tensor_recv_next"))


def receive_ahead() -> None:
    """Changes only runs with --overlap-p2p-communication-warmup-flush."""
    forward, backward = _Direction(_FORWARD, "send_next", "recv_prev"), _Direction(_BACKWARD, "send_prev", "recv_next")
    P2PCommunicator.send_forward_recv_forward = lambda *args, **kwargs: forward.exchange(*args, **kwargs)
    P2PCommunicator.send_backward_recv_backward = lambda *args, **kwargs: backward.exchange(*args, **kwargs)


class _Promise:
    """The tensor and the handle that the schedule holds for a receive that starts later."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.tensor = torch.empty(0, dtype=dtype, device=torch.cuda.current_device(), requires_grad=True)
        self.work: Any = None

    def wait(self) -> None:
        self.work.wait()


class _Direction:
    """`send` and `receive` are Megatron's names for the two transfers."""

    def __init__(self, stock: Callable[..., Any], send: str, receive: str) -> None:
        self._stock, self._send, self._receive = stock, send, receive
        self._promise: _Promise | None = None
        self._last_send: Any = None

    def exchange(self, stage: Any, *leaving: torch.Tensor | None, **options: Any) -> Any:
        if not (stage.config.overlap_p2p_comm_warmup_flush and options.get("overlap_p2p_comm")):
            return self._stock(stage, *leaving, **options)
        if not leaving and options[self._receive]:  # Only to receive ahead does the schedule name the tensor, as None.
            self._promise = _Promise(stage.config.pipeline_dtype)
            return self._promise.tensor, {self._receive: self._promise}
        promise, self._promise = self._promise, None
        if promise is None:
            arriving, handles = self._stock(stage, *leaving, **options)
        else:
            arriving, handles = None, self._keep_promise(stage, promise, *leaving)
        # Validation never waits for its last send, which gloo would drop with its handle.
        self._last_send = handles.get(self._send, self._last_send)
        return arriving, handles

    def _keep_promise(self, stage: Any, promise: _Promise, leaving: torch.Tensor | None) -> dict[str, Any]:
        """Starts the promised receive and then the send, and returns the send's handle."""
        if self._send == "send_next":
            shape, _ = stage._communicate_shapes(leaving, None, True, False)
        else:
            _, shape = stage._communicate_shapes(None, leaving, False, True)
        with torch.cuda.stream(self._idle_stream):
            arriving = promise.tensor.new_empty(shape)
            promise.work = _start(stage, self._receive, arriving)[self._receive]
        if arriving.is_cuda:
            arriving.record_stream(torch.cuda.current_stream())
        promise.tensor.data = arriving
        return _start(stage, self._send, leaving)

    @functools.cached_property
    def _idle_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()


def _start(stage: Any, transfer: str, tensor: torch.Tensor | None) -> dict[str, Any]:
    return p2p_communication._p2p_ops(
        **_NOTHING | {f"tensor_{transfer}": tensor},
        group=stage.pp_group,
        prev_pipeline_rank=stage.prev_rank,
        next_pipeline_rank=stage.next_rank,
    )
