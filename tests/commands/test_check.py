import dataclasses
import functools
import sys
from unittest import mock

import pytest
import torch
from transformers.models.phi.modeling_phi import PhiMLP

from megamm import families
from megamm.commands.check.flags import not_checked, parse_check_flags, passed_on
from megamm.commands.check.report import Report
from megamm.commands.main import main
from megamm.config.kernels import KernelFlags, TowerFlags
from megamm.config.rules import IGNORED
from megamm.hf.source import open_source
from megamm.models.lora.adapter import Lora
from megamm.models.own_forward.stage import OwnForwardStage
from megamm.parallel import tower_copies
from megamm.training.optimizers.muon import newton_schulz
from megamm.training.optimizers.muon import update as muon_update
from tests.support.launch import command, launch, words
from tests.support.layouts import EP_OVERLAP, TP_OVERLAP, ep

TP2 = "--tensor-model-parallel-size 2"


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("qwen2_5_vl", f"{TP2} --sequence-parallel --pipeline-model-parallel-size 2 --loss-normalization sqrt"),
        (
            "llava",
            "--use-torch-fsdp2 --freeze vision --bf16 --data-path absent --train-epochs 2 --save-interval 9",
        ),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "--context-parallel-size 2 --cp-comm-type a2a --max-pixels 262144"),
        ("qwen3_5_moe", "--expert-model-parallel-size 2"),
        ("glm4v_moe", f"{TP2} {TP_OVERLAP} {ep(2)} {EP_OVERLAP} --cpu-offloading-num-layers 1"),
        ("qwen3_vl", "--balance-towers"),
        ("hunyuan_vl", ""),
        # These three have no family of their own.
        ("llava_next", "--pipeline-model-parallel-size 2"),
        ("mistral3", TP2),
        ("vipllava", "--freeze vision --loss-normalization micro-batch"),
    ],
)
def test_a_sound_layout_passes_with_a_table(tmp_path, tiny, model, flags):
    run = command(tmp_path, "check --hf-model", model if "/" in model else tiny(model), flags).succeeded()
    assert "plain HF loss" in run.outputs[0]
    assert "layers.*.self_attn.q_proj" in run.outputs[0]
    assert "WRONG" not in run.outputs[0]


def check_without_the_copies_gradients(flags, folder):
    with mock.patch.object(tower_copies, "reduce_gradients"):
        main(["check", *flags])


def check_with_shards_orthogonalised_alone(flags, folder):
    def in_halves(stack, *settings):
        return torch.cat([newton_schulz.orthogonalise(half, *settings) for half in stack.chunk(2, 1)], 1)

    with mock.patch.object(muon_update, "orthogonalise", in_halves):
        main(["check", *flags])


def test_it_runs_muon_and_notices_a_wrong_update(tmp_path, tiny):
    flags = words("--hf-model", tiny("qwen3_moe"), "--optimizer muon --muon-nesterov --lora-rank 2")
    assert "3 Muon steps" in command(tmp_path, "check", *flags).succeeded().outputs[0]
    launch(functools.partial(check_with_shards_orthogonalised_alone, flags), tmp_path).refused("differs from plain")


def test_it_runs_the_towers_where_the_real_model_would(tmp_path, tiny):
    flags = words("--hf-model", tiny("qwen3_vl"), "--pipeline-model-parallel-size 2")
    run = launch(functools.partial(check_without_the_copies_gradients, flags), tmp_path)
    run.refused("towers: on all stages", "differs from plain Hugging Face, most in", "visual")


def test_tower_flags_reach_the_run_and_what_cannot_be_checked_is_listed(tiny):
    given = "--hf-model m --freeze vision --tower-cache-gib 9 --lr 2 --tower-batch=step --bf16"
    args, model = parse_check_flags(words(given)), open_source(str(tiny("llama"))).architecture
    assert args.world_size == 2 and not not_checked(args, model)
    assert passed_on(args, set()) == words("--freeze vision --tower-cache-gib 9 --tower-batch=step")
    args = parse_check_flags(words(given, "--lora-rank 2 --lora-dropout 0.1 --fused-kernels on"))
    assert not_checked(args, model) == {"--lora-dropout", "--fused-kernels"}
    assert passed_on(args, {"--freeze"}) == words("--tower-cache-gib 9 --tower-batch=step --lora-rank 2")
    with_rows = dataclasses.replace(model, lora=Lora({}, token_rows={"model.embed_tokens": (7,)}))
    assert "--add-tokens" in not_checked(args, with_rows)


def test_every_flag_for_towers_and_speed_is_passed_on_or_listed():
    flags = KernelFlags.FLAGS | TowerFlags.FLAGS
    assert flags and not [name for name, flag in flags.items() if flag.check is IGNORED]
    assert passed_on(parse_check_flags(words("--no-balance-towers --no-shuffle")), set()) == ["--no-balance-towers"]


def check_with(table, key, changes, flags, folder):
    entries = getattr(families, table)
    entries[key] = dataclasses.replace(entries[key], **changes)
    main(flags)


def test_a_plan_that_silently_loses_gradients_fails_and_names_the_module(tmp_path, tiny):
    """Without its entry, the projector's gradients are not summed over the ranks that share out the images."""
    changes = {"components": {"vision": ("model.vision_model",)}}
    flags = words("check --hf-model", tiny("idefics3"), TP2)
    run = launch(functools.partial(check_with, "FAMILIES", "idefics3", changes, flags), tmp_path)
    run.refused("WRONG", "most in model.connector.modality_projection.proj.weight")


def test_a_plan_that_leaves_out_a_projection_fails_and_names_it(tmp_path, tiny):
    flags = words("check --hf-model", tiny("llava"), TP2)
    run = launch(
        functools.partial(check_with, "DECODER_PLANS", "llama", {"mlp_inputs": ("gate_proj",)}, flags), tmp_path
    )
    run.refused("mlp.up_proj")


def check_with_a_wrong_head(is_unsteady, flags, folder):
    right = OwnForwardStage._for_the_head
    OwnForwardStage._for_the_head = lambda *args: 1.01 * right(*args)
    if is_unsteady:
        stock = PhiMLP.forward
        PhiMLP.forward = lambda self, x: stock(self, x) + 1e-6 * (1e6 * x).sin()
    main(flags)


@pytest.mark.parametrize(("is_unsteady", "verdict"), [(False, "this layout differs"), (True, "cannot be checked")])
def test_a_difference_is_put_down_to_rounding_only_if_that_moves_plain_hf(tmp_path, any_type, is_unsteady, verdict):
    flags = words("check --own-forward --hf-model", any_type("phi"))
    run = launch(functools.partial(check_with_a_wrong_head, is_unsteady, flags), tmp_path)
    run.refused(verdict)
    assert run.outputs[0].count("Trying another") == 2 * is_unsteady


def test_a_model_with_a_head_count_for_each_layer_is_checked_at_another_depth(tmp_path, any_type):
    run = command(tmp_path, "check --hf-model", any_type("laguna")).succeeded()
    assert "gives the numbers of plain Hugging Face" in run.outputs[0]


def test_an_impossible_layout_is_refused(tmp_path, tiny):
    command(tmp_path, "check --hf-model", tiny("llava"), "--tensor-model-parallel-size 8").refused("4 heads")


def test_a_gradient_that_is_not_a_number_fails_even_in_the_last_step():
    report, good = Report(), {"a.weight": torch.ones(2)}
    report.add_step(1.0, 1.0, good, good)
    report.add_step(1.0, 1.0, good, {"a.weight": torch.full((2,), torch.nan)})
    assert report.failures == ["a.weight"]


def check_beside_another_script(model, folder):
    (folder / "pretrain_vlm.py").write_text("raise SystemExit('another project')")
    sys.path.insert(0, str(folder))
    del sys.modules["pretrain_vlm"]
    sys.modules.pop("megamm.commands.check.command", None)
    main(["check", "--hf-model", str(model)])


def test_another_projects_pretrain_vlm_is_not_run(tmp_path, tiny):
    launch(functools.partial(check_beside_another_script, tiny("llama")), tmp_path).succeeded()
