"""Models that megamm has no file for: inferred, refused, or registered from outside."""

import dataclasses
import functools
import sys
from pathlib import Path

import pytest
import transformers as tf

from megamm import families
from megamm.commands.main import main
from megamm.errors import UserError
from megamm.families import DecoderPlan, Family, register
from megamm.hf.source import open_source
from tests.families.test_plans import build
from tests.support import oracle
from tests.support.launch import launch, words
from tests.support.parity import assert_parity


@pytest.fixture(autouse=True)
def _own_tables(monkeypatch):
    for table in ("FAMILIES", "DECODER_PLANS", "_REGISTERED"):
        monkeypatch.setattr(families, table, getattr(families, table).copy())


def test_an_inferred_family_trains_like_plain_hf(tmp_path, tiny, data):
    assert_parity(tmp_path, tiny("llava_next"), data, "--freeze projector", frozen=("projector",))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "internvl", "llava"])
def test_inference_finds_the_parts_that_a_file_names(tiny, name):
    del families.FAMILIES[name]
    source = open_source(str(tiny(name)))
    assert build(tiny(name)).family.inferred
    for key, _ in source.skeleton.named_parameters():
        assert source.family.component_of(key) == oracle.component(key)


def test_a_model_whose_tokens_for_an_image_depend_on_the_sample_is_not_inferred(tiny):
    del families.FAMILIES["llava_onevision"]
    with pytest.raises(UserError, match=r"'llava_onevision' is not supported: .*other tokens for an image"):
        build(tiny("llava_onevision"))


def test_image_tokens_that_attend_both_ways_would_not_pass_for_causal(tiny):
    register(dataclasses.replace(families.FAMILIES["gemma3"], inferred=True, bidirectional_media=False))
    with pytest.raises(UserError, match="does more than run a causal decoder"):
        build(tiny("gemma3"))


def test_a_registered_plan_gets_the_scale_and_the_cap_of_its_models_logits(tiny):
    register(DecoderPlan(("granite", "gemma2")))
    granite, gemma2 = (open_source(str(tiny(name))).plan for name in ("granite", "gemma2"))
    assert (granite.inferred, granite.changes_embeddings, granite.logit_scale) == (False, True, pytest.approx(1 / 1.5))
    assert gemma2.logit_cap == 2


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("t5", "encoder-decoder"),
        ("vit", "does not generate text"),
        ("mllama", "cross-attention"),
        ("janus", "`vqmodel`"),
    ],
)
def test_another_kind_of_model_is_refused_with_the_reason(model_type, reason):
    with pytest.raises(UserError, match=f"'{model_type}' is not supported: .*{reason}"):
        families.family_for(tf.AutoConfig.for_model(model_type))


def test_a_registered_family_takes_the_place_of_inference_and_is_checked(tiny):
    family = Family(("vipllava",), decoder="model.language_model")
    register(family)
    assert open_source(str(tiny("vipllava"))).family is family
    register(Family(("vipllava",), decoder="model.text_model"))
    with pytest.raises(UserError, match=r"names 'model\.text_model'"):
        open_source(str(tiny("vipllava")))
    with pytest.raises(UserError, match="Give a tuple"):
        register(Family("vipllava", decoder="model"))
    with pytest.raises(UserError, match="component 'tower'"):
        register(Family(("vipllava",), decoder="model", components={"tower": ("model.vision_tower",)}))


def command_beside(site, flags, folder):
    sys.path.append(str(site))
    main(flags)


def test_the_commands_find_an_installed_family(tmp_path, tiny):
    """The family is the manual's example. As an inferred one, the model would be refused --max-pixels."""
    manual = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    (tmp_path / "my_models.py").write_text(manual.partition("# my_models.py\n")[2].partition("```")[0])
    (info := tmp_path / "my_models-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-models\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[megamm.families]\nmistral3 = my_models:MISTRAL3\n")
    flags = words("check --max-pixels 3136 --hf-model", tiny("mistral3"))
    launch(functools.partial(command_beside, tmp_path, flags), tmp_path).succeeded()
