"""Towers at native resolution and Whisper's encoder, on tiny parts. Plain transformers is the judge of each result."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from megamm.commands.main import main
from megamm.data.batch import Work
from megamm.data.media.audio import AudioHeader
from megamm.families.moss_transcribe import plan_audio
from megamm.hf.source import open_source
from megamm.models.flops import FlopCounter
from tests.support import oracle, tiny_models
from tests.support.conversations import chat, noise_image, write_conversations, write_rows
from tests.support.launch import command, train, words
from tests.support.layouts import ALL_STAGES, ep, pp
from tests.support.oldest import needs_type
from tests.support.parity import assert_parity
from tests.support.tiny_models.parts import VIT, decoder_config

NOISE = np.random.default_rng(0)
IMAGE = Image.fromarray(NOISE.integers(256, size=(64, 64, 3), dtype=np.uint8))
SOUND = NOISE.uniform(-1, 1, 21_000).astype(np.float32)


@pytest.fixture(scope="module")
def towers(tmp_path_factory, tiny):
    """The flags that name each tower."""
    siglip, naflex, whisper = (tmp_path_factory.mktemp(name) for name in ("siglip", "naflex", "whisper"))
    text = {**VIT, "vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    tf.SiglipModel(tf.SiglipConfig(text_config=text, vision_config={**VIT, "image_size": 64})).save_pretrained(siglip)
    tf.SiglipImageProcessor(size={"height": 64, "width": 64}, image_mean=[0.4, 0.5, 0.6]).save_pretrained(siglip)
    tf.Siglip2VisionModel(tf.Siglip2VisionConfig(**VIT, num_patches=9)).save_pretrained(naflex)
    tf.Siglip2ImageProcessor(max_num_patches=16).save_pretrained(naflex)
    sizes = {f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    sizes |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 8, "d_model": 16, "num_mel_bins": 8, "init_std": 0.2}
    tf.WhisperForConditionalGeneration(tf.WhisperConfig(**sizes, max_source_positions=100)).save_pretrained(whisper)
    tf.WhisperFeatureExtractor(feature_size=8, chunk_length=2).save_pretrained(whisper)
    return {
        "siglip": ("--native-resolution --vision-model", siglip),
        "naflex": ("--vision-model", naflex),
        "qwen3_vl": ("--vision-model", tiny("qwen3_vl")),
        "whisper": ("--audio-model", whisper),
    }


def base_model(folder, model_type, dtype=torch.float32, **settings):
    """Untied, with no chat template, no room for another token, and a tokenizer that adds a BOS."""
    tokenizer = tiny_models.tokenizer(["</s>"], add_bos=True)
    config = tf.AutoConfig.for_model(
        model_type, **decoder_config(tokenizer, 4, 2, vocab_size=len(tokenizer), **settings)
    )
    tf.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def assemble(output, tower, language, flags=""):
    if "--audio-model" in tower:
        needs_type("moss_transcribe_diarize")
    main(words("assemble", *tower, "--language-model", language, "--output", output, flags))
    return output


def load(folder):
    model, info = oracle.load_model(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values())
    return model, tf.AutoProcessor.from_pretrained(folder)


def inputs_for(processor, *media):
    parts = [
        {"type": "image", "image": x} if isinstance(x, Image.Image) else {"type": "audio", "audio": x} for x in media
    ]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "what is"}]}]
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


@pytest.mark.parametrize(
    ("tower", "language", "model_type"),
    [
        ("siglip", "llama", "lfm2_vl"),
        ("naflex", "gpt_oss", "lfm2_vl"),
        ("naflex", {"model_type": "mixtral", "num_local_experts": 4, "dtype": torch.bfloat16}, "lfm2_vl"),
        ("qwen3_vl", {"model_type": "qwen3", "head_dim": 16}, "qwen3_vl"),
        ("qwen3_vl", "qwen3_moe", "qwen3_vl_moe"),
        ("qwen3_vl", "llama", "cosmos3_omni"),
        ("qwen3_vl", {"model_type": "qwen2"}, "cosmos3_omni"),
        ("whisper", "stablelm", "moss_transcribe_diarize"),
        ("whisper", "deepseek_v3", "moss_transcribe_diarize"),
    ],
    ids=lambda value: value if isinstance(value, str) else value["model_type"],
)
def test_the_language_model_is_unchanged_and_the_whole_generates(tmp_path, tiny, towers, tower, language, model_type):
    language = tiny(language) if isinstance(language, str) else base_model(tmp_path / "language", **language)
    model, processor = load(assemble(tmp_path / "whole", towers[tower], language))
    assert model.config.model_type == model_type

    alone = oracle.load_model(language, dtype=torch.float32)
    rows, carried = alone.config.vocab_size, model.model.language_model.state_dict()
    for name, value in alone.model.state_dict().items():
        assert torch.equal(carried[name][: len(value)], value), name
    assert torch.equal(model.lm_head.weight[:rows], alone.lm_head.weight)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == alone.config.tie_word_embeddings
    ids = torch.randint(rows - 10, (1, 30))
    torch.testing.assert_close(model(input_ids=ids).logits[..., :rows], alone(ids).logits)

    item, other = (SOUND, SOUND[::-1].copy()) if tower == "whisper" else (IMAGE, IMAGE.rotate(90))
    inputs = inputs_for(processor, item, other)
    assert not torch.allclose(model(**inputs).logits[0, -1], model(**inputs_for(processor, item, item)).logits[0, -1])
    cached, whole = (model.generate(**inputs, max_new_tokens=3, use_cache=cache) for cache in (True, False))
    assert torch.equal(cached, whole)


def test_a_fixed_siglip_gives_its_own_features_at_its_own_size(tmp_path, tiny, towers):
    source = towers["siglip"][1]
    model, processor = load(assemble(tmp_path, towers["siglip"], tiny("llama", dtype=torch.bfloat16)))
    fixed, tower = tf.SiglipVisionModel.from_pretrained(source), model.model.vision_tower
    for name, value in tower.state_dict().items():
        assert torch.equal(value.flatten().sort().values, fixed.state_dict()[name].flatten().sort().values), name
    wanted = fixed(**tf.AutoImageProcessor.from_pretrained(source)(IMAGE, return_tensors="pt")).last_hidden_state
    found = tower(**processor.image_processor(IMAGE, return_tensors="pt")).last_hidden_state
    torch.testing.assert_close(found[:, :16], wanted)


def test_qwen3_vls_tower_is_carried_and_its_mergers_are_new(tmp_path, tiny, towers):
    model, processor = load(assemble(tmp_path, towers["qwen3_vl"], tiny("qwen3_moe"), "--merge 4"))
    source = oracle.load_model(tiny("qwen3_vl")).model.visual.state_dict()
    for name, value in model.model.visual.state_dict().items():
        assert torch.equal(value, source[name]) == ("merger" not in name), name
    inputs = inputs_for(processor, IMAGE.resize((128, 64)))
    assert (inputs["input_ids"] == model.config.image_token_id).sum() == 2
    assert model(**inputs).logits.isfinite().all()


@pytest.mark.parametrize(("flags", "tokens"), [("", 17), ("--audio-window 1 --merge 5", 14)])
def test_whispers_encoder_gives_its_own_features(tmp_path, tiny, towers, flags, tokens):
    source = towers["whisper"][1]
    model, processor = load(assemble(tmp_path, towers["whisper"], tiny("llama"), flags))
    encoder, inputs = tf.WhisperModel.from_pretrained(source).encoder, inputs_for(processor, SOUND)
    for name, value in model.model.audio_tower.state_dict().items():
        assert torch.equal(value, encoder.state_dict()[name][: len(value)]), name
    assert (inputs["input_ids"] == model.config.audio_token_id).sum() == tokens
    assert model(**inputs).logits.isfinite().all()
    if not flags:
        mel = tf.AutoFeatureExtractor.from_pretrained(source)(SOUND, sampling_rate=16_000, return_tensors="pt")
        found = model.model.audio_tower(inputs["input_features"]).last_hidden_state
        torch.testing.assert_close(found, encoder(**mel).last_hidden_state)


@pytest.mark.parametrize("tower", ["siglip", "qwen3_vl"])
def test_images_of_two_sizes_keep_them_and_give_plain_hfs_loss(tmp_path, towers, tower):
    folder = assemble(tmp_path / "whole", towers[tower], base_model(tmp_path / "language", "llama"))
    images = [noise_image(tmp_path / f"{size[0]}.png", size) for size in ((64, 64), (160, 96))]
    data = write_rows(tmp_path / "rows.jsonl", [chat("what is", "a red cat", image) for image in images])
    flags = "--seq-length 128 --train-iters 1 --no-packing --global-batch-size 2 --lr 1e-3 --num-workers 0"
    (step,) = train(tmp_path, "--hf-model", folder, "--train-data-path", data, flags, reuse=True).succeeded().steps

    (model, _), samples = load(folder), oracle.load_samples(folder, data)
    assert [int((one["input_ids"] == model.config.image_token_id).sum()) for one in samples] == [4, 15]
    assert step["loss"] == pytest.approx(np.mean([model(**one).loss.item() for one in samples]), rel=1e-5)


@pytest.mark.parametrize(("tower", "suffix"), [("naflex", "png"), ("whisper", "wav")])
def test_with_experts_it_trains_like_plain_hf_with_the_tower_on_all_stages(tmp_path, tiny, towers, tower, suffix):
    folder = assemble(tmp_path / "whole", towers[tower], tiny("qwen3_moe"))
    data = write_conversations(tmp_path / "rows.jsonl", suffix=suffix)
    assert_parity(tmp_path, folder, data, f"{pp(2)} {ep(2)} {ALL_STAGES} --seq-length 256", ranks=4, steps=2)


def test_generation_stops_where_the_template_ends_a_turn_and_the_seed_draws_the_projector(tmp_path, tiny, towers):
    language = shutil.copytree(tiny("llama"), tmp_path / "language")
    (language / "generation_config.json").write_text('{"eos_token_id": 0}')
    first, again, other = (
        assemble(tmp_path / name, towers["naflex"], language, flags)
        for name, flags in {"first": "", "again": "", "other": "--seed 1"}.items()
    )
    end = tf.AutoTokenizer.from_pretrained(first).convert_tokens_to_ids("<|im_end|>")
    assert json.loads((first / "generation_config.json").read_text())["eos_token_id"] == [0, end]
    first, again, other = (load_file(folder / "model.safetensors") for folder in (first, again, other))
    assert all(torch.equal(first[key], again[key]) for key in first)
    assert {oracle.component(key) for key in first if not torch.equal(first[key], other[key])} == {"projector"}


def test_a_model_that_only_hears_passes_the_check_and_has_its_flops_counted(tmp_path, tiny, towers):
    folder = assemble(tmp_path / "whole", towers["whisper"], tiny("llama"))
    command(tmp_path, "check --hf-model", folder).succeeded()

    source, model = open_source(str(folder)), oracle.load_model(folder, attn_implementation="eager").model
    processor = tf.AutoProcessor.from_pretrained(folder)
    inputs, plan = inputs_for(processor, SOUND), plan_audio(processor, source.config, AudioHeader(len(SOUND), 16_000))
    with FlopCounterMode(display=False) as counted:
        features = model.get_audio_features(inputs["input_features"], inputs["input_features_mask"], None).pooler_output
    sizes = {"audio_rows": plan.patches, "audio_attended": plan.attended, "audio_stem": plan.stem}
    work = Work(media_tokens=len(features), audio_tokens=len(features), **sizes)
    assert FlopCounter(source.architecture, ("audio", "projector"))(work) == counted.get_total_flops()


@pytest.mark.parametrize(
    ("tower", "language", "flags", "message"),
    [
        ("qwen3_vl", "gpt_oss", "", "no stock class joins .* 'gpt_oss'.* Use SigLIP 2's tower"),
        ("qwen3_vl", {"model_type": "mistral", "sliding_window": 9}, "", "sliding_window=9"),
        ("qwen3_vl", {"model_type": "llama", "head_dim": 4}, "", "head_dim=4"),
        ("naflex", "gemma2", "", "--language-model .* caps its logits"),
        ("whisper", "granite", "", "--language-model .* scales its logits"),
        ("naflex", "llava", "", "--language-model .* no causal language model"),
        ("whisper", "llama", "--merge 3", "does not divide the 100 frames .* 1, 2, 4, 5, 10"),
        ("whisper", "llama", "--audio-window 3", "longer than the encoder's 2 s"),
        ("whisper", "llama", "--vision-model x", "not both"),
        ("whisper", "llama", "--native-resolution", "is for --vision-model"),
        ("naflex", "llama", "--audio-window 1", "is for --audio-model"),
        ("naflex", "llama", "--merge 0", "1 or more"),
    ],
)
def test_what_no_stock_class_holds_is_refused(tmp_path, tiny, towers, tower, language, flags, message):
    language = tiny(language) if isinstance(language, str) else base_model(tmp_path / "language", **language)
    with pytest.raises(SystemExit, match=message):
        assemble(tmp_path / "whole", towers[tower], language, flags)
    assert not list(tmp_path.glob("whole/*"))


def test_a_tower_under_the_wrong_flag_or_with_a_tensor_missing_is_refused(tmp_path, tiny, towers):
    damaged = shutil.copytree(towers["naflex"][1], tmp_path / "damaged")
    tensors = load_file(damaged / "model.safetensors")
    save_file({key: x for key, x in tensors.items() if "post_layernorm" not in key}, damaged / "model.safetensors")
    for tower, message in {
        (): "a tower is needed",
        ("--vision-model", towers["whisper"][1]): "Give it as --audio-model",
        ("--merge 2 --vision-model", towers["siglip"][1]): "Add --native-resolution",
        ("--vision-model", damaged): "--vision-model .* lack .*post_layernorm",
    }.items():
        with pytest.raises(SystemExit, match=message):
            assemble(tmp_path / "whole", tower, tiny("llama"))
