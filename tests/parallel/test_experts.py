"""Mixtures of experts: the balance loss and the load, in layouts that combine expert parallelism with the others."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from tests.support import oracle
from tests.support.frozen_step import assert_matches, train_frozen
from tests.support.launch import command, train
from tests.support.layouts import FSDP, FULL, INTERLEAVED, OVERLAPPED, SELECTIVE, SHARDED, UNPACKED, cp, ep, pp, tp
from tests.support.parity import assert_close_per_tensor, assert_parity, load_weights
from tests.support.tensors import assert_identical

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

# Widths that the grouped matmul takes as they are. Those of the other tests are padded for it.
ALIGNED = {"moe_intermediate_size": 8, "router_aux_loss_coef": 0.5}


def balanced_losses(model, coefficient, samples):
    """Hugging Face's own balance loss, of one sample and one layer at a time."""
    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    seen = []
    hooks = [router.register_forward_hook(lambda _, args, output: seen.append(output)) for router in routers]
    ce = sum(oracle.weighted_losses(model, samples))
    for hook in hooks:
        hook.remove()
    weighted = [len(logits) * load_balancing_loss_func((logits,), 4, 2) for logits, _, _ in seen]
    aux = sum(weighted) / sum(len(logits) for logits, _, _ in seen)
    layers = (seen[index :: len(routers)] for index in range(len(routers)))
    counts = torch.stack(
        [torch.cat([chosen for *_, chosen in layer]).flatten().bincount(minlength=4) for layer in layers]
    )
    loads = counts / counts.double().mean(1, keepdim=True)
    parts = {"ce_loss": ce, "aux_loss": aux, "expert_load_max": loads.max(), "expert_load_min": loads.min()}
    return {"loss": ce + coefficient * aux, **parts}


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("qwen3_vl_moe", 1, f"{FULL} --recompute-num-layers 2 --moe-aux-loss-coeff 2"),
        ("qwen3_vl_moe", 4, f"{ep(4)} {tp(2)} {cp(2, 'a2a')} {SELECTIVE}"),
        ("qwen3_5_moe", 4, f"{ep(2)} {pp(2)} {INTERLEAVED} {FULL}"),
        ("qwen3_5_moe", 4, f"{ep(2)} {tp(2)} {OVERLAPPED} {UNPACKED}"),
        ("qwen3_vl_moe", 2, f"{FSDP} {ep(2)} {UNPACKED}"),
    ],
)
def test_the_balance_loss_and_the_load_do_not_depend_on_the_layout(tmp_path, tiny, data, name, ranks, flags):
    folder = tiny(name, **ALIGNED)
    run, model = train_frozen(tmp_path, folder, data, flags, ranks=ranks), oracle.load_model(folder)
    losses = functools.partial(balanced_losses, model, 2 if "coeff" in flags else 0.5)
    assert_matches(run, oracle.load_samples(folder, data), dict(model.named_parameters()), losses)


@pytest.mark.parametrize("sharding", ["", FSDP])
def test_a_rank_whose_experts_get_no_token_keeps_in_step(tmp_path, tiny, data, sharding):
    """Whatever the token, the first layer's router chooses the first two experts."""
    folder = shutil.copytree(tiny("qwen3_vl_moe", moe_intermediate_size=8), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for key, tensor in tensors.items():
        if key.endswith("embed_tokens.weight") or key.endswith("visual.merger.linear_fc2.bias"):
            tensor[..., 0] = 5
        if key.endswith("layers.0.mlp.gate.weight"):
            tensor[:, 0] = torch.tensor([1.0, 1, -1, -1])
    save_file(tensors, folder / "model.safetensors")
    run = assert_parity(tmp_path, folder, data, f"{ep(2)} {sharding}", ranks=2, steps=2)
    assert [line["expert_load_min"] for line in run.steps] == [0, 0]


def test_a_rank_without_media_serves_the_backward_pass_of_one_that_has_some(tmp_path, tiny, data):
    flags = f"{ep(2)} {UNPACKED} --freeze vision language"
    assert_parity(tmp_path, tiny("qwen3_vl_moe"), data, flags, ranks=2, frozen=["vision", "language"])


class ExpertBytes(Callback):
    def on_train_start(self, context):
        held = [p for name, p in unwrap_model(context.model[0]).named_parameters() if ".experts." in name]
        print(f"expert bytes: {sum(p.nbytes for p in held)};", flush=True)


@pytest.mark.parametrize(("name", "optimizer"), [("qwen3_vl_moe", ""), ("qwen3_omni_moe", SHARDED)])
def test_experts_are_shared_out_and_resume_in_another_layout(tmp_path, tiny, data, name, optimizer):
    """One stores its experts transposed, and the other one by one."""
    recipe = "--seq-length 140 --global-batch-size 4 --train-iters 4 --lr 1e-3 --adam-eps 1e-5 --num-workers 0"
    inputs, saved = ("--hf-model", tiny(name), "--train-data-path", data, recipe), tmp_path / "saved"
    whole = train(tmp_path, *inputs, "--export-hf", tmp_path / "whole").succeeded()
    same = (*inputs, "--save", saved, "--load", saved, "--export-hf", tmp_path / "resumed")
    first = train(
        tmp_path, *same, ep(2), optimizer, "--exit-interval 2", ranks=2, callbacks=[ExpertBytes()]
    ).succeeded()
    rest = train(tmp_path, *same, tp(2), ranks=2).succeeded()

    before, wanted, actual = map(load_weights, (tiny(name), tmp_path / "whole", tmp_path / "resumed"))
    total = sum(tensor.nbytes for key, tensor in before.items() if ".experts." in key)
    assert all(f"expert bytes: {total // 2};" in output for output in first.outputs)
    assert [line["loss"] for line in first.steps + rest.steps] == pytest.approx(
        [x["loss"] for x in whole.steps], rel=1e-5
    )
    updates = ({key: weights[key] - before[key] for key in before} for weights in (actual, wanted))
    assert_close_per_tensor(*updates, 1e-3, 1e-4)
    command(tmp_path, "export --load", saved, "--output", tmp_path / "converted").succeeded()
    assert_identical(tmp_path / "converted", tmp_path / "resumed")


def test_a_file_that_lacks_one_expert_is_refused(tmp_path, tiny, data):
    folder = shutil.copytree(tiny("qwen3_omni_moe"), tmp_path / "model")
    for path in folder.glob("*.safetensors"):
        save_file({key: x for key, x in load_file(path).items() if "layers.1.mlp.experts.2.up" not in key}, path)
    command(tmp_path, "import --hf-model", folder, "--output", tmp_path / "out").refused("only some of the experts")
