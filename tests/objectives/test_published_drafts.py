"""Drafts as others publish them: with sliding or causal layers, in a model's subfolder, or as a bare file."""

import functools
import json
import shutil
import types

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config

from megamm.errors import UserError
from megamm.hf import hub
from megamm.hf.source import open_source
from megamm.kernels import choice
from megamm.kernels.choice import Kernels
from megamm.objectives.drafts.addition import DraftAddition
from megamm.objectives.drafts.attention import CachedContext, PackedContext
from megamm.objectives.drafts.network import Draft
from megamm.objectives.drafts.published_formats import write_draft_config
from megamm.objectives.drafts.stored_draft import open_draft
from tests.objectives.test_draft import train_draft
from tests.support import oracle
from tests.support.drafts import draft_losses, load_z_lab_draft, run_block
from tests.support.frozen_step import assert_matches
from tests.support.launch import command
from tests.support.layouts import cp

dflash = pytest.importorskip("dflash.model", reason="install it with: pip install --no-deps dflash")

SLIDING, FULL, SIZE = "sliding_attention", "full_attention", 4
MIXED = {"layer_types": [SLIDING, FULL], "use_sliding_window": True, "sliding_window": 6}
NARROW = {"layer_types": [SLIDING] * 2, "use_sliding_window": True, "sliding_window": 3}


@pytest.fixture(scope="module")
def target(tiny):
    return open_source(str(tiny("llama")))


def publish(folder, target, **settings):
    """Returns z-lab's draft, and saves it."""
    sizes = target.architecture.sizes
    own = {"block_size": SIZE, "mask_token_id": 5, "target_layer_ids": [0, 2]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    shape = {"hidden_size": sizes.hidden, "intermediate_size": 24, "num_hidden_layers": 2, **heads}
    config = Qwen3Config(**shape, num_target_layers=sizes.layers, initializer_range=0.2, dflash_config=own, **settings)
    torch.manual_seed(0)
    (draft := dflash.DFlashDraftModel(config)).save_pretrained(folder)
    return draft


def amend(folder, own=(), **settings):
    config = json.loads((folder / "config.json").read_text())
    config["dflash_config"].update(own)
    (folder / "config.json").write_text(json.dumps(config | settings))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("stated", "for_vllm", "in_z_lab"),
    [
        (MIXED, {}, MIXED),
        (NARROW | {"is_causal": False}, {"causal": True}, NARROW | {"is_causal": False}),
        (MIXED, {"causal": False}, MIXED | {"is_causal": False}),
        ({}, {"causal": True}, {"is_causal": True}),
        ({}, {"use_swa": True, "swa_window_size": 3}, NARROW | {"is_causal": False}),
        ({}, {"use_swa": True, "swa_window_size": 3, "causal": True}, NARROW),
    ],
)
@torch.no_grad()
def test_masked_layers_equal_z_labs_in_training_decoding_and_the_export(
    tmp_path, monkeypatch, target, stated, for_vllm, in_z_lab
):
    plain = publish(tmp_path / "plain", target, **in_z_lab)
    publish(tmp_path, target, **stated)
    amend(tmp_path, for_vllm)
    spec = open_draft("--draft", str(tmp_path), target).spec
    (draft := Draft(spec)).load_state_dict(plain.state_dict())
    lengths, anchors = (9, 14), ([1, 8], [2, 3, 13])
    taps = [torch.randn(length, 2 * spec.sizes.hidden) for length in lengths]
    blocks = [(sample, anchor) for sample, held in enumerate(anchors) for anchor in held]
    embeddings = torch.randn(1 + len(blocks), spec.sizes.hidden)

    def one_at_a_time(reference):
        for number, (sample, anchor) in enumerate(blocks, 1):
            yield run_block(reference, embeddings[None, [number, *[0] * (SIZE - 1)]], taps[sample][None, :anchor])[0]

    wanted, positions = torch.cat([*one_at_a_time(plain)]), torch.tensor([anchor for _, anchor in blocks])
    context, places = draft.context_of(torch.cat(taps)), torch.cat([torch.arange(length) for length in lengths])
    for flex in (False, True):
        monkeypatch.setattr(choice, "_active", Kernels(flex=flex))
        attend = PackedContext(spec, types.SimpleNamespace(positions=positions, by_sample=anchors), lengths)
        torch.testing.assert_close(draft(context, places, embeddings, positions, attend), wanted)

    attend, context = CachedContext(spec), draft.context_of(taps[1])
    for number, start, anchor in ((2, 0, 2), (3, 2, 3), (4, 3, 13)):
        new = context[start:anchor], torch.arange(start, anchor)
        found = draft(*new, embeddings[[0, 1 + number]], torch.tensor([anchor]), attend)
        torch.testing.assert_close(found, wanted.split(SIZE)[number])

    write_draft_config(tmp_path, spec, None)
    (tmp_path / "draft_config.json").replace(tmp_path / "config.json")
    assert torch.equal(torch.cat([*one_at_a_time(load_z_lab_draft(tmp_path)[0])]), wanted)
    described = DraftAddition(spec).describe()
    assert DraftAddition(open_draft("--draft", str(tmp_path), target).spec).describe() == described
    assert DraftAddition.described_by(json.loads(json.dumps(described["draft"]))).spec == spec


def test_a_draft_with_sliding_layers_trains_as_z_labs_class_does(tmp_path, tiny, data):
    model, saved = tiny("idefics3"), tmp_path / "saved"
    publish(tmp_path / "given", open_source(str(model)), **MIXED)
    flags = ("--draft-load", tmp_path / "given", "--draft-loss-decay 2 --export-hf", tmp_path / "export")
    run = train_draft(tmp_path, model, data, *flags, cp(2), "--save", saved, ranks=2, record=(1, 2), reuse=True)
    assert "windows: 6 causal, full" in run.succeeded().outputs[0]
    draft, parameters = load_z_lab_draft(tmp_path / "export")
    assert (draft.config.layer_types, draft.config.sliding_window) == ([SLIDING, FULL], 6)
    losses = functools.partial(draft_losses, oracle.load_model(model).requires_grad_(False), draft, decay=2)
    assert_matches(run, oracle.load_samples(model, data), parameters, losses)
    layout = "--draft-format transformers"
    train_draft(tmp_path, model, data, *flags, layout).refused("Use --draft-format z-lab")
    command(tmp_path, "export --load", saved, "--output", tmp_path / "no", layout).refused("Use --draft-format z-lab")


@pytest.mark.parametrize(
    ("own", "settings", "phrase"),
    [
        ({"use_swa": True}, {}, "Set sliding_window"),
        ({"attention_sink_bias": True}, {}, "has attention_sink_bias True"),
        ({}, {"is_neox_style": False}, "has is_neox_style False"),
        ({}, {"layer_types": ["linear_attention", FULL]}, "has linear_attention layers"),
        ({}, {"rope_parameters": None, "rope_scaling": {"type": "yarn"}}, "has rope_type yarn"),
    ],
)
def test_a_setting_that_would_be_run_wrongly_is_named(tmp_path, target, own, settings, phrase):
    publish(tmp_path, target)
    amend(tmp_path, own, **settings)
    with pytest.raises(UserError, match=phrase):
        open_draft("--draft", str(tmp_path), target)


def as_hunyuan_saves(folder, path):
    tensors = {f"draft_model.{key}": x for key, x in load_file(folder / "model.safetensors").items()}
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path)
    return path


def test_a_models_own_draft_is_found_and_describes_tensors_that_have_no_config(tmp_path, monkeypatch, target):
    model = shutil.copytree(target.folder, tmp_path / "model")
    publish(model / "dflash", target)
    target, bare = open_source(str(model)), as_hunyuan_saves(model / "dflash", tmp_path / "run/model.safetensors")
    wanted = open_draft("--draft", str(model / "dflash"), target)

    def snapshot_download(name, allow_patterns, ignore_patterns, **options):
        files = [str(path.relative_to(model)) for path in model.rglob("*.*")]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (tmp_path / name / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(model / file, tmp_path / name / file)
        return tmp_path / name

    monkeypatch.setattr(hub.huggingface_hub, "snapshot_download", snapshot_download)
    for given in (model, "org/one", "org/two/dflash", bare, bare.parent):
        found = open_draft("--draft", str(given), target)
        assert found.spec == wanted.spec and found.entries.keys() == wanted.entries.keys()
    assert not list(tmp_path.glob("org/*/model.safetensors"))  # The target's weights were not fetched.
    (bare.parent / "config.json").write_text(json.dumps({"model_type": "hunyuan_vl", "block_size": 8}))
    assert open_draft("--draft", str(bare.parent), target).spec.block_size == 8


def test_training_starts_from_a_bare_file_and_says_what_it_assumes(tmp_path, tiny, data):
    model = tiny("idefics3")
    given = publish(tmp_path / "given", open_source(str(model))).state_dict()
    bare = as_hunyuan_saves(tmp_path / "given", tmp_path / "run/draft.safetensors")
    flags = ("--train-iters 1 --draft-anchors 1 --draft-load", bare, "--export-hf", tmp_path / "export")
    summary = train_draft(tmp_path, model, data, *flags, reuse=True).succeeded().outputs[0]
    assert "25 of 25 tensors" in summary and "they have no config" in summary
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), dict(given), rtol=0, atol=0)
    evaluation = ("evaluate-draft --hf-model", model, "--data-path", data, "--draft", bare)
    command(tmp_path, *evaluation).refused("Put its config.json beside it")
