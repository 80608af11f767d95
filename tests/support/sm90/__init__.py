"""Compiles for an H100 (sm_90) on a machine without a GPU, and shows what would be launched.

Code runs on fake tensors of any size. Inductor writes the Triton kernels that it would write for an H100, and its own
wrapper calls them, but a launch is only noted. Triton and ptxas then compile each kernel. No number is computed.

    def norm(tokens):
        module, x = RMSNorm(2048).bfloat16(), sm90.tensor(1, tokens, 2048)
        with sm90.traced() as trace:
            sm90.forward_and_backward(fused_forward, module, x)
        return trace

    print(sm90.run(norm, 8192))
"""

from tests.support.sm90.process import run, run_here
from tests.support.sm90.ptx import Kernel
from tests.support.sm90.tracing import Launch, Trace, forward_and_backward, tensor, traced

__all__ = ["Kernel", "Launch", "Trace", "forward_and_backward", "run", "run_here", "tensor", "traced"]
