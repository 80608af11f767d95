"""Holds an inferred plan to its decoder's own forward pass, on a narrow random copy, before anything trains.

The copy runs as it would in training, in one process: on a pack, a layer to a pipeline stage, and with its blocks cut
for two tensor-parallel ranks. Whatever else mixes tokens, or passes between layers, shows here as a difference.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from megamm.errors import UserError
from megamm.families import plan_for
from megamm.families.conventions import unsupported_decoder
from megamm.families.decoder_plan import DecoderPlan
from megamm.families.family import Family
from megamm.families.narrowing import WINDOW, narrow
from megamm.families.remembering import describe_config, remembered
from megamm.families.skeleton import DecoderSizes, PassThrough, build_skeleton, decoder_of, zeros_for_empty
from megamm.kernels.choice import Kernels, active, use_kernels
from megamm.models.layers.attention import use_packed_attention
from megamm.models.layers.entry import entering_with
from megamm.models.layers.experts import prepare_experts
from megamm.models.packing import Packing, follow_packing
from megamm.parallel.layout import Layout
from megamm.parallel.pieces import piece_of
from megamm.parallel.tensor import TensorSharder, check_attention, check_mlp
from megamm.parallel.token_split import split_tokens

_LENGTHS = (WINDOW + 5, WINDOW + 3)


@remembered(describe_config)
def proven_plan(config: Any) -> DecoderPlan:
    plan = plan_for(config)
    return verify_decoder(config, plan) if plan.inferred else plan


def verify_decoder(config: Any, plan: DecoderPlan) -> DecoderPlan:
    """Returns the plan, with the reason why tensor parallelism cannot cut the layers, if there is one."""
    real = decoder_of(build_skeleton(config))
    with trial_conditions():
        try:
            stock = _narrow_copy(real)
            embeddings = torch.randn(1, sum(_LENGTHS), stock.config.hidden_size)
            wanted = torch.cat([_run(stock, [x.shape[1]], x) for x in embeddings.split(_LENGTHS, 1)], 1)
            is_same = _agree(_run_in_stages(_prepared(stock, plan), embeddings), wanted)
        except Exception as error:  # A decoder that departs from the conventions may fail in any way.
            raise UserError(unsupported_decoder(config, f"a small copy fails on a pack ({_cause(error)})")) from None
        if not is_same:
            reason = "its layers do more to a pack than attend within each sample and pass their hidden states on"
            raise UserError(unsupported_decoder(config, reason))
        try:
            _check_shapes(real, plan, DecoderSizes.of(config))
            is_same = _agree(_run_in_stages(_prepared(stock, plan, ranks=2), embeddings), wanted)
            why = None if is_same else "the halves of its attention or of its MLP do not add up to the whole"
        except UserError as error:
            why = str(error).partition(". ")[0]
        except Exception as error:
            why = f"its layers fail on half of their heads and width ({_cause(error)})"
    return dataclasses.replace(plan, why_no_tp=why)


@contextlib.contextmanager
def trial_conditions() -> Iterator[None]:
    """Runs a narrow copy on the same random numbers on every rank, and leaves the run's own alone."""
    threads, kernels = torch.get_num_threads(), active()
    use_kernels(Kernels())  # The run's may need a GPU.
    torch.set_num_threads(1)  # Workers are forked later, and OpenMP's threads do not survive that.
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(threads)
        use_kernels(kernels)


def _narrow_copy(real: Any) -> Any:
    config = narrow(real.config)
    config.vocab_size, config.pad_token_id = 1, 0  # It is given embeddings.
    with zeros_for_empty():
        decoder = type(real)._from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    for parameter in decoder.parameters():  # A gate of zero would hide its branch, and small scores a cap on them.
        parameter += 0.1 * torch.randn_like(parameter)
    return decoder.eval()


def _check_shapes(decoder: Any, plan: DecoderPlan, sizes: DecoderSizes) -> None:
    for layer in decoder.layers:
        check_attention(layer.get_submodule(plan.attention), plan, sizes)
        if plan.experts_of(layer) is None:
            check_mlp(layer.get_submodule(plan.mlp), plan, sizes)


def _prepared(stock: Any, plan: DecoderPlan, ranks: int = 1) -> Any:
    decoder = copy.deepcopy(stock)
    use_packed_attention(decoder)
    for index, layer in enumerate(decoder.layers):
        if ranks > 1:
            parts = [_blocks_of_rank(layer, plan, DecoderSizes.of(stock.config), rank, ranks) for rank in range(ranks)]
            for name, blocks in zip((plan.attention, plan.mlp), zip(*parts, strict=True), strict=False):
                layer.get_submodule(name).forward = functools.partial(_sum_of, blocks)
        follow_packing(layer, index, [layer.get_submodule(plan.attention)])
    prepare_experts(decoder, Family((), decoder=""), _group(0, 1), Layout())
    return decoder


def _blocks_of_rank(whole: nn.Module, plan: DecoderPlan, sizes: DecoderSizes, rank: int, ranks: int) -> list[nn.Module]:
    layer, sharder = copy.deepcopy(whole), TensorSharder(_group(rank, ranks), sequence_parallel=False)
    blocks = sharder.cut_blocks(layer, plan, sizes)
    for name, parameter in layer.named_parameters():
        if parameter in sharder.cuts:
            for piece in piece_of(parameter.zero_(), sharder.cuts[parameter]):
                piece.data.copy_(whole.get_parameter(name)[piece.box])
    for module in layer.modules():
        if not getattr(module, "adds_bias", True):
            module.get_parameter("bias").zero_()
    return blocks


def _group(rank: int, size: int) -> Any:
    return SimpleNamespace(rank=lambda: rank, size=lambda: size)


def _sum_of(blocks: tuple[nn.Module, ...], *args: Any, **kwargs: Any) -> Any:
    outputs = [block(*args, **kwargs) for block in blocks]
    return (sum(output[0] for output in outputs), *outputs[0][1:]) if isinstance(outputs[0], tuple) else sum(outputs)


def _run(decoder: Any, lengths: Any, hidden: torch.Tensor, **options: Any) -> torch.Tensor:
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return decoder(inputs_embeds=hidden, position_ids=positions, use_cache=False, **options).last_hidden_state


def _run_in_stages(decoder: Any, hidden: torch.Tensor) -> torch.Tensor:
    layers, norm, decoder.norm = list(decoder.layers), decoder.norm, PassThrough()
    for own in layers:
        decoder.layers = nn.ModuleList(layer if layer is own else PassThrough() for layer in layers)
        with contextlib.nullcontext() if own is layers[0] else entering_with(decoder, hidden):
            hidden = _run(decoder, _LENGTHS, hidden, packing=Packing(split_tokens(_LENGTHS, 0, 1)))
    return norm(hidden)


def _agree(ours: torch.Tensor, wanted: torch.Tensor) -> bool:
    return ours.shape == wanted.shape and bool((wanted - ours).norm() <= 1e-4 * wanted.norm())


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
