"""What the trial finds of a model, and what is refused with which reason."""

import dataclasses
import functools
import shutil

import pytest
import transformers

from megamm import families
from megamm.checkpoint.weights.start import Start
from megamm.commands.main import main
from megamm.config.rules import ANY_MODEL
from megamm.config.section import Section, flag
from megamm.data.encoding.whole_sample import WholeSampleEncoder
from megamm.data.sample import Media, Sample, Turn
from megamm.errors import BadSample, UserError
from megamm.families import skeleton
from megamm.families.structure import family_by_structure
from megamm.flags.parser import parse_flags
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from megamm.models.own_forward.trial import narrow_copy
from megamm.objectives.causal_lm import causal_lm
from megamm.objectives.objective import Setup
from megamm.objectives.own_forward import through_own_forward
from megamm.objectives.registry import objective_for
from megamm.training.setup.model import processor_for
from megamm.training.setup.source import open_model
from megamm.training.setup.towers import tower_options
from tests.support import oracle
from tests.support.launch import command, words
from tests.support.layouts import ALL_STAGES, FSDP, ep, pp, tp
from tests.support.own_forward import HAS_FSDP

OF_DATA = "DP, FSDP" if HAS_FSDP else "DP"


def objective(folder, flags="--own-forward", **changes):
    config = parse_flags(words("--seq-length 512", flags))
    source = open_model(config, str(folder))
    source.config.get_text_config().update(changes)
    source = dataclasses.replace(source)  # without the skeleton of the unchanged config
    return objective_for(Setup(config, Start(source, None), functools.partial(load_processor, source)))


def test_a_model_takes_its_own_forward_only_where_it_must(tiny, any_type):
    assert "rung" not in objective(tiny("llava_next"), "").summary
    summary = objective(any_type("mllama"), "").summary["rung"]
    assert summary == f"its own forward, on text, image; takes packs, {OF_DATA}, TP, PP, CP"


def test_a_model_whose_inferred_family_fails_its_trial_takes_its_own_forward(tiny, monkeypatch):
    monkeypatch.delitem(families.FAMILIES, "llava_onevision")
    assert open_source(str(tiny("llava_onevision"))).family.inferred
    assert "its own forward, on text, image" in objective(tiny("llava_onevision"), "").summary["rung"]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5", "internvl", "llava", "smolvlm", "gemma3"])
def test_the_structure_gives_the_components_that_a_file_names(tiny, name):
    source = open_model(parse_flags(["--own-forward"]), str(tiny(name)))
    for key, _ in source.skeleton.named_parameters():
        assert source.family.component_of(key) == oracle.component(key)


def test_the_scale_and_the_cap_are_the_true_models_and_not_its_narrow_copys(any_type, monkeypatch):
    monkeypatch.setattr(narrow_copy, "_SMALL", 0)  # Narrowing lowers a cap to 2.
    rule = objective(any_type("gemma2"), final_logit_softcapping=30.0).architecture.proven.logits
    assert (rule.scale, rule.cap) == pytest.approx((1, 30))
    assert objective(any_type("granite"), logits_scaling=8.0).architecture.proven.logits.scale == 1 / 8


def test_a_cap_is_found_where_a_module_applies_it(any_type):
    assert objective(any_type("inkling2")).architecture.proven.logits.cap


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model, logits: logits.relu(), "does more to its logits"),
        (lambda model, logits: logits * model.model.final_layernorm.weight[0], "applies further weights"),
    ],
)
def test_logits_that_are_changed_otherwise_are_refused(any_type, monkeypatch, change, reason):
    stock = transformers.PhiForCausalLM.forward

    def forward(self, **inputs):
        output = stock(self, **inputs)
        return dataclasses.replace(output, logits=change(self, output.logits))

    monkeypatch.setattr(transformers.PhiForCausalLM, "forward", forward)
    with pytest.raises(UserError, match=reason):
        objective(any_type("phi"))


def test_a_module_with_its_own_tokenizer_reads_only_the_prompt(any_type):
    folder = any_type("instructblip")
    encoder = objective(folder).encoder()
    _, inputs = encoder.process(chat((Media("image", folder / "data/image0.png"), "a cat"), ("a dog",)))
    read = encoder.processor.qformer_tokenizer.decode(inputs["qformer_input_ids"][0])
    assert "cat" in read and "dog" not in read
    assert inputs["qformer_attention_mask"].shape == inputs["qformer_input_ids"].shape


def test_a_model_that_sees_the_reply_which_it_predicts_is_refused(any_type, monkeypatch):
    monkeypatch.setattr(WholeSampleEncoder, "_for_other_readers", lambda *args: {})
    with pytest.raises(UserError, match="sees the end of a reply"):
        objective(any_type("instructblip"))


@pytest.mark.parametrize(
    ("model_type", "flags", "reason"),
    [
        ("inkling2_loop", pp(2), f"calls its layer 2 again, or out of order. It takes {OF_DATA}, TP, EP"),
        ("bloom", "--context-parallel-size 2", f"BloomBlock .* It takes {OF_DATA}, TP, PP"),
        ("instructblipvideo", "", "its processor has no argument for videos"),
        ("zamba2", tp(2), f"its layers share .* It takes {OF_DATA}, PP"),
        ("zamba2", "--overlap-grad-reduce", "its layers share .* Remove the flag"),
        ("mamba2", ep(2), "it has no experts"),
        ("zaya", "--moe-router-enable-expert-bias", "may also send a token to no expert"),
        ("mamba2", f"{tp(2)} --sequence-parallel", "--sequence-parallel does not apply"),
        ("mamba2", "--tp-comm-overlap", "--tp-comm-overlap does not apply"),
        ("inkling2_loop", "--overlap-grad-reduce", "--overlap-grad-reduce does not apply .* its layer 2 again"),
        ("mamba2", "--recompute-granularity selective", "Use --recompute-granularity full"),
        ("mamba2", "--task preference", "--task preference does not apply"),
        ("mamba2", "--mtp-num-layers 1", "--mtp-num-layers does not apply"),
        ("mllama", "--add-tokens '<box>'", "its embedding and its head have rows for different tokens"),
        ("mamba", "--lora-rank 2 --lora-targets dt_proj", "--lora-targets dt_proj matches"),  # It would never run.
        ("inkling2_loop", "--lora-rank 2 --lora-targets weight_proj", "weight_proj matches"),  # PEFT would not load it.
    ],
)
def test_what_the_rung_cannot_take_is_refused_with_the_reason(any_type, model_type, flags, reason):
    with pytest.raises(UserError, match=reason):
        objective(any_type(model_type), f"--own-forward {flags}")


def test_fsdp_is_refused_and_not_offered_where_torch_cannot_reduce_unused_parameters(any_type, monkeypatch):
    monkeypatch.setattr("megamm.objectives.own_forward.TAKES_FSDP", False)
    assert "FSDP" not in objective(any_type("mamba2")).summary["rung"]
    with pytest.raises(UserError, match=r"--use-torch-fsdp2 does not apply .* Upgrade it"):
        objective(any_type("mamba2"), f"--own-forward {FSDP}")


def test_the_towers_stay_on_the_first_stage_and_all_stages_are_refused(any_type):
    mllama = objective(any_type("mllama"), pp(2))
    assert not tower_options(parse_flags(words(pp(2))), mllama).all_stages
    with pytest.raises(UserError, match="--tower-placement all-stages does not apply"):
        tower_options(parse_flags(words(pp(2), ALL_STAGES)), mllama)


def test_a_flag_is_refused_unless_it_is_declared_to_work(any_type):
    class NewFlags(Section):
        declared: bool = flag("--declared", "", ANY_MODEL)
        undeclared: bool = flag("--undeclared", "")

    config = dataclasses.replace(parse_flags(["--own-forward"]), added=(NewFlags(),))
    source = open_model(config, str(any_type("mamba2")))
    setup = Setup(dataclasses.replace(config, given=frozenset(NewFlags.FLAGS)), Start(source, None), None)
    with pytest.raises(UserError, match="--undeclared does not apply"):
        through_own_forward(causal_lm(setup), setup)


@pytest.mark.parametrize(("model_type", "reason"), [("t5", "encoder-decoder"), ("vit", "does not generate text")])
def test_a_model_that_does_not_continue_text_is_refused(model_type, reason):
    with pytest.raises(UserError, match=reason):
        family_by_structure(transformers.AutoConfig.for_model(model_type))


def chat(*turns):
    return Sample(tuple(Turn(("user", "assistant")[number % 2], parts) for number, parts in enumerate(turns)))


def test_only_replies_are_supervised_and_no_cut_ends_before_an_image(any_type):
    folder = any_type("lfm2_vl")
    encoder, image = objective(folder).encoder(), Media("image", folder / "data/image0.png")
    sample = encoder.encode(chat((image, "a cat"), ("a cat",), ("a cat", image), ("a dog",)))
    assert encoder.processor.decode(sample.input_ids[sample.supervised]) == "a cat<|im_end|>a dog<|im_end|>"
    assert len(sample.inserted) == 2 and sample.media_tokens > 2
    assert sample.cut(sample.inserted[1][0]) is None
    assert len(sample.cut(len(sample) - 2)) == len(sample) - 2


def test_a_row_that_is_far_too_long_is_measured_by_its_start_and_can_be_cut(any_type):
    folder = any_type("lfm2_vl")
    encoder, image = objective(folder).encoder(), Media("image", folder / "data/image0.png")
    long, short = (encoder.encode(chat((image, "a cat"), ("a dog " * count,))) for count in (50_000, 600))
    assert long.is_partial and len(long) < 100_000 and not short.is_partial
    assert long.cut(512).input_ids.tolist() == short.input_ids[:512].tolist()


def test_an_added_token_that_the_models_code_takes_for_another_is_refused(any_type, monkeypatch):
    stock = transformers.PhiForCausalLM.forward
    last = len(transformers.AutoTokenizer.from_pretrained(any_type("phi"))) - 1

    def forward(self, input_ids, **inputs):
        return stock(self, input_ids.clamp(max=last), **inputs)

    objective(any_type("phi"), "--own-forward --add-tokens '<box>'")
    monkeypatch.setattr(transformers.PhiForCausalLM, "forward", forward)
    with pytest.raises(UserError, match=f"does not take the id {last + 1} for a token of text"):
        objective(any_type("phi"), "--own-forward --add-tokens '<box>'")


def test_a_model_that_cannot_be_built_is_refused_for_that_reason(any_type, monkeypatch):
    monkeypatch.setattr(skeleton, "_HUGE", 1)
    monkeypatch.setattr(skeleton, "_LARGE", 1)
    with pytest.raises(UserError, match=r"its buffer \S+ has over"):
        family_by_structure(transformers.AutoConfig.from_pretrained(any_type("nemotron_h")))


def test_the_processor_of_an_inferred_familys_trial_is_the_runs(tiny, monkeypatch):
    config = parse_flags(["--add-tokens", "<box>"])
    source = open_model(config, str(tiny("llava_next")))
    monkeypatch.delattr(transformers.AutoProcessor, "from_pretrained")
    assert processor_for(config.processor, source).tokenizer.encode("<box>")[-1] == source.added_tokens["<box>"]


def test_a_row_that_the_model_cannot_take_is_a_bad_sample(any_type):
    folder = any_type("paligemma")
    encoder, image = objective(folder).encoder(), Media("image", folder / "data/image0.png")
    with pytest.raises(BadSample, match="text alone, which this model does not take"):
        encoder.encode(chat(("a cat",), ("a dog",)))
    with pytest.raises(BadSample, match="has audio, which this model does not take"):
        encoder.encode(chat((Media("audio", b""),), ("a dog",)))
    with pytest.raises(BadSample, match="token in its text"):
        encoder.encode(chat((image, encoder.processor.image_token), ("a dog",)))


def test_inspect_shows_the_rows_with_their_images(tmp_path, any_type):
    folder, page = any_type("lfm2_vl"), tmp_path / "page.html"
    data = "--seq-length 160 --num-workers 0 --train-data-path", folder / "data/train.jsonl"
    main(words("inspect --hf-model", folder, *data, "--output", page))
    assert "image0.png" in page.read_text() and "data:image/jpeg" in page.read_text()


def test_plan_estimates_and_runs_it_from_its_config_alone(tmp_path, any_type):
    shutil.copy(any_type("gemma4_text") / "config.json", tmp_path)
    flags = "plan --gpus 4 --gpu-memory 1 --seq-length 256 --dry-run --hf-model", tmp_path, pp(2), tp(2)
    output = command(tmp_path, *flags).succeeded().outputs[0]
    assert "As given, it fits" in output and "exactly once" in output
    assert "A layer of each kind ran forward and backward" in output
