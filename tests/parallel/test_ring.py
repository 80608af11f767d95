"""Ring attention gives the numbers of attention under a dense mask, and of plain Hugging Face in real layouts."""

import contextlib
import dataclasses
import itertools
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megamm.kernels import choice, partial_attention
from megamm.kernels.attention import AttentionShape
from megamm.kernels.choice import Kernels, use_kernels
from megamm.kernels.trial.comparison import TrialInputs, WrongResult
from megamm.kernels.trial.partial_attention import try_partial_attention
from megamm.models.layers.attention import _packed_attention, _visible_keys
from megamm.models.packing import Packing
from megamm.parallel import ring
from megamm.parallel.token_split import Span, split_tokens
from tests.support import gpu_packages
from tests.support.conversations import TEXT_ONLY, write_conversations
from tests.support.launch import launch, train
from tests.support.layouts import FSDP, FULL, INTERLEAVED, OVERLAPPED, SELECTIVE, SP, UNPACKED, cp, ep, pp, tp
from tests.support.parity import BASE, assert_parity

HEADS, KV_HEADS, WIDTH = 4, 2, 8
PACKS = [[61], [2], [1, 1, 1], [5, 33, 1, 2, 48, 7], [300]]


@dataclasses.dataclass(frozen=True)
class Layer:
    window: int | None = None
    chunk: int | None = None
    two_way: bool = False
    cap: float | None = None
    sinks: bool = False
    value_width: int = WIDTH


LAYERS = [
    Layer(),
    *(Layer(window=size) for size in (1, 4, 25)),
    Layer(chunk=9),
    Layer(two_way=True),
    Layer(two_way=True, window=6),
    Layer(cap=1.5),
    Layer(cap=1.5, window=7),
    Layer(sinks=True, window=5),
    Layer(value_width=4),
    Layer(value_width=12),
]


def images_in(lengths):
    edges = ((2, 5), (5, 19), (26, 33))
    return [Span(sample, *edge) for sample, length in enumerate(lengths) for edge in edges if edge[1] <= length]


def attend_densely(layer, lengths, query, key, value, sinks):
    masks = []
    for sample, length in enumerate(lengths):
        at, other = torch.arange(length)[:, None], torch.arange(length)
        seen = other <= at
        for image in images_in(lengths) if layer.two_way else ():
            if image.sample == sample:
                seen[image.start : image.stop, image.start : image.stop] = True
        size = layer.chunk or length
        masks.append(seen & (at - other < (layer.window or length)) & (at // size == other // size))
    key, value = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.3
    if layer.cap:
        scores = (scores / layer.cap).tanh() * layer.cap
    scores = scores.masked_fill(~torch.block_diag(*masks), -torch.inf)
    if layer.sinks:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(key)], value)


def assert_ring_is_dense_attention(layer, lengths, group):
    generator, tokens = torch.Generator().manual_seed(0), sum(lengths)
    shapes = (HEADS, WIDTH), (KV_HEADS, WIDTH), (KV_HEADS, layer.value_width), (HEADS, layer.value_width)
    *wholes, gradient = (torch.randn(tokens, *shape, generator=generator).double() for shape in shapes)
    wholes = [x.requires_grad_() for x in (*wholes, torch.randn(HEADS, generator=generator).double())]
    dense = attend_densely(layer, lengths, *wholes)
    dense.backward(gradient)

    split = split_tokens(lengths, group.rank(), group.size(), multiple=2)

    def own(whole):
        return split.local([whole.detach().float().permute(1, 2, 0)]).permute(2, 0, 1).contiguous()

    leaves, sinks = [own(x).requires_grad_() for x in wholes[:3]], wholes[3].detach().float().requires_grad_()
    config = types.SimpleNamespace(attention_chunk_size=layer.chunk, layer_types=["chunked_attention"])
    output, _ = _packed_attention(
        types.SimpleNamespace(config=config, layer_idx=0),
        *(x.transpose(0, 1)[None] for x in leaves),
        None,
        packing=Packing(split, group, "p2p", two_way=images_in(lengths) if layer.two_way else ()),
        scaling=0.3,
        sliding_window=layer.window,
        softcap=layer.cap,
        s_aux=sinks if layer.sinks else None,
    )
    output[0].backward(own(gradient))
    pairs = [(output[0], own(dense)), *((x.grad, own(whole.grad)) for x, whole in zip(leaves, wholes, strict=False))]
    if layer.sinks:
        dist.all_reduce(sinks.grad, group=group)
        pairs.append((sinks.grad, wholes[3].grad.float()))
    for found, wanted in pairs:
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5, msg=lambda text: f"{layer} {lengths}: {text}")


def assert_transfers_have_work_beside_them(group):
    events = []

    def noting(name, function):
        def noted(*args):
            events.append((name, args[0]))
            return function(*args)

        return noted

    with contextlib.ExitStack() as patches:
        for owner, name in (
            (ring._Hop, "__init__"),
            (ring._Hop, "wait"),
            (ring, "attend_part"),
            (ring, "part_gradients"),
        ):
            patches.enter_context(mock.patch.object(owner, name, noting(name, getattr(owner, name))))
        assert_ring_is_dense_attention(Layer(), [300], group)
    hops = [hop for name, hop in events if name == "wait"]
    assert len(hops) == 3 * (group.size() - 1)
    for hop in hops:
        start, end = (at for at, (_, subject) in enumerate(events) if subject is hop)
        assert {"attend_part", "part_gradients"} & {name for name, _ in events[start:end]}


def rings_of_two_and_three(folder):
    dist.init_process_group("gloo")
    groups = [group for group in (dist.group.WORLD, dist.new_group([0, 1])) if isinstance(group, dist.ProcessGroup)]
    for group in groups:
        for layer, lengths in itertools.product(LAYERS, PACKS[:-1]):
            assert_ring_is_dense_attention(layer, lengths, group)
        assert_transfers_have_work_beside_them(group)
    with mock.patch.multiple(partial_attention, _SCORES_AT_ONCE=1, _FEWEST_QUERIES=16):
        for layer in LAYERS:
            assert_ring_is_dense_attention(layer, PACKS[-1], dist.group.WORLD)
    for package in ("flash_attn", "flash_attn_3"):
        use_kernels(Kernels(attention=package))
        with gpu_packages.installed(package):
            for layer in LAYERS:
                assert_ring_is_dense_attention(layer, PACKS[3], dist.group.WORLD)


def test_a_ring_is_attention_under_a_dense_mask_and_overlaps_each_transfer(tmp_path):
    output = launch(rings_of_two_and_three, tmp_path, ranks=3).succeeded().outputs[0]
    assert "called _flash_attn_varlen_backward" in output and "called _flash_attn_backward" in output


def test_each_step_of_a_causal_ring_is_one_call_with_the_same_work_on_every_rank():
    lengths, ranks, scores = [64, 160, 16], 4, set()
    for rank in range(ranks):
        split = split_tokens(lengths, rank, ranks)
        mask = ring.RingMask.of(_visible_keys((), None, split.spans, lengths), split, ranks, torch.device("cpu"))
        for (tiles,) in mask.visiting:
            assert not tiles.causal
            scores.add(sum(a * b for a, b in zip(tiles.query_counts, tiles.key_counts, strict=True)))
    assert scores == {sum((length // ranks) ** 2 // 2 for length in lengths)}


def test_the_trial_rejects_a_kernel_whose_log_sum_exp_is_in_another_base():
    def in_base_two(*args, **options):
        output, log_sums, _ = gpu_packages.flash_attn_varlen_func(*args, **options)
        return output, log_sums * 1.4427, None

    shapes, inputs = (
        [AttentionShape(4, 2, 8, causal=True, sliding=True)],
        TrialInputs(torch.device("cpu"), torch.bfloat16),
    )
    with gpu_packages.installed("flash_attn"), mock.patch.object(choice, "_active", Kernels(attention="flash_attn")):
        try_partial_attention(shapes, inputs)
        with mock.patch("flash_attn.flash_attn_varlen_func", in_base_two), pytest.raises(WrongResult):
            try_partial_attention(shapes, inputs)


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("qwen2_5_vl", 4, f"{cp(2, 'p2p')} {pp(2)} {INTERLEAVED} {FULL}"),  # sliding windows
        ("gemma3", 3, f"{cp(3, 'p2p')} {SELECTIVE} {FSDP}"),  # images that attend both ways
        ("qwen3_5_moe", 4, f"{cp(2, 'p2p')} {tp(2)} {SP} {ep(2)}"),  # linear attention between
        ("gpt_oss", 2, f"{cp(2, 'p2p')} {OVERLAPPED} {UNPACKED}"),  # sinks
    ],
)
def test_a_ring_trains_like_plain_hf(tmp_path, tiny, data, name, ranks, flags):
    if name == "gpt_oss":
        data = write_conversations(tmp_path / "text.jsonl", TEXT_ONLY)
    run = assert_parity(tmp_path, tiny(name), data, flags, ranks, steps=2)
    assert "(p2p)" in run.outputs[0]


def test_a_ring_refuses_attention_dropout(tmp_path, tiny, data):
    inputs = ("--hf-model", tiny("qwen3_vl", attention_dropout=0.1), "--train-data-path", data, BASE)
    train(tmp_path, *inputs, cp(2, "p2p"), ranks=2).refused("--cp-comm-type p2p has no attention dropout")
