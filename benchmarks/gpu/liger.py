"""Gives the opponents all of Liger's kernels for Qwen3-VL, and proves that they run.

`use_liger_kernel` only logs that it knows no patch for a model, and a patch may replace what is no longer called.
"""

import types
from typing import Any

# A word in the name of each kernel's node in autograd's graph. TRL refuses Liger's loss, as it has one of that kind.
_LAYERS = ("LigerRMSNorm", "LigerRope", "LigerSiLUMul")
_LOSSES = {"hf": "LigerFusedLinearCrossEntropy", "trl": "ChunkedLogProb"}


def patch_mlps(model: Any) -> None:
    """Liger 0.8's patch for Qwen3-VL takes a `swiglu` option and ignores it."""
    from liger_kernel.transformers import LigerSwiGLUMLP

    for layer in model.model.language_model.layers:
        layer.mlp.forward = types.MethodType(LigerSwiGLUMLP.forward, layer.mlp)


def use_only_loss(model: Any, trainer: str) -> None:
    """For a model whose layers are compiled. Liger's own function for this would patch the class."""
    from liger_kernel.transformers.model.qwen3_vl import lce_forward

    if trainer == "hf":
        model.forward = types.MethodType(lce_forward, model)


def require_kernels(model: Any, trainer: str, in_layers: bool = True) -> None:
    """The model's first call raises unless each kernel has had a part in its loss."""

    def check(module: Any, args: Any, output: Any) -> None:
        handle.remove()
        names = _node_names(output.loss.grad_fn)
        wanted = [*(_LAYERS if in_layers else ["CompiledFunction"]), _LOSSES[trainer]]
        if absent := [word for word in wanted if not any(word in name for name in names)]:
            raise RuntimeError(f"the model ran without {', '.join(absent)}, so this opponent is not at its best")

    handle = model.register_forward_hook(check)


def _node_names(root: Any) -> set[str]:
    seen, pending = set(), [root]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.name() for node in seen}
