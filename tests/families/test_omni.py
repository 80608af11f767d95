"""The omni models see, hear and train as plain Hugging Face does, and keep their talker."""

import functools
import inspect
import json
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoProcessor
from transformers.video_utils import load_video

from megamm.data.batch import Work
from megamm.data.encoding.encoder import Encoder
from megamm.errors import BadSample, UserError
from megamm.families.skeleton import build_random
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from megamm.models.architecture import Architecture
from megamm.models.flops import FlopCounter
from tests.support import oracle, parity
from tests.support.conversations import noise_image, write_rows
from tests.support.labels import dialogue, encode_row
from tests.support.launch import command, train
from tests.support.recordings import noise_frames, write_sound, write_video

OMNI = QWEN2_5, QWEN3 = "qwen2_5_omni", "qwen3_omni_moe"
SMALL = {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}
HEARING = {"use_audio_in_video": True, "videos_kwargs": {"size": SMALL}}


class Item(NamedTuple):
    kind: str
    path: object
    sound: object = None


def noise(samples):
    return np.random.default_rng(samples).integers(-9000, 9000, samples, dtype=np.int16)


def sound(folder, samples, silence=0):
    wave = np.pad(noise(samples - silence), (0, silence))
    return Item("audio", write_sound(folder / f"{samples}.wav", wave[None] / 2**15, 16_000), wave)


def video(folder, frames, samples=0, size=(64, 48), silence=0):
    """At 6 frames a second."""
    wave = np.pad(noise(samples - silence), (0, silence)) if samples else None
    path = write_video(folder / f"{frames}-{samples}.mov", noise_frames(frames, size), fps=6, sound=wave)
    return Item("video", path, wave)


def row_of(items, answer="a red cat"):
    parts = [{"type": item.kind, item.kind: str(item.path)} for item in items]
    return dialogue([*parts, {"type": "text", "text": "what is"}], [{"type": "text", "text": answer}])


def hears_all_videos_or_none(processor):
    """As in transformers 5.17."""
    return "load_audio_from_video" not in inspect.getsource(type(processor))


def stock_inputs(processor, items, answer="a red cat", **settings):
    """From the stock processor, for the stock thinker."""
    videos = [item for item in items if item.kind == "video"]
    sounds = [item for item in items if item.sound is not None]
    media = {"images": [Image.open(item.path) for item in items if item.kind == "image"] or None}
    media["audio"] = [item.sound.astype(np.float32) / 2**15 for item in sounds] or None
    if videos:
        frames, metadata = zip(*(load_video(str(item.path), backend="pyav") for item in videos), strict=True)
        media["videos"] = list(frames)
        media["videos_kwargs"] = {"video_metadata": list(metadata), "do_sample_frames": True, "fps": 2, **settings}
    heard = any(item.sound is not None for item in videos)
    if heard and hears_all_videos_or_none(processor):
        media["videos_kwargs"]["use_audio_in_video"] = True
    elif heard:
        paths = [item.path for item in videos]
        media["load_audio_from_video"] = True
        media["audio_from_video_indices"] = [paths.index(x.path) if x.kind == "video" else None for x in sounds]
    text = processor.apply_chat_template(row_of(items, answer)["messages"])
    inputs = processor(text=text, **media, return_tensors="pt")
    reply = len(processor.tokenizer(f"{answer}<|im_end|>")["input_ids"])
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[0, -reply - 1 : -1] = inputs["input_ids"][0, -reply - 1 : -1]
    return {**inputs, "use_audio_in_video": heard, "labels": labels}


@functools.cache
def opened(folder):
    return open_source(str(folder))


def build(folder, settings=HEARING, max_pixels=None):
    source = opened(folder)
    return Encoder(load_processor(source, settings, max_pixels), source.family, source.skeleton)


def stock_positions(folder, inputs):
    mask = inputs.get("feature_attention_mask")
    return opened(folder).skeleton.thinker.get_rope_index(
        *map(inputs.get, ("input_ids", "image_grid_thw", "video_grid_thw", "attention_mask", "use_audio_in_video")),
        None if mask is None else mask.sum(1),
        inputs.get("video_second_per_grid"),
    )[0][:, 0]


def assert_as_processed(folder, encoder, items, wanted):
    sample = encode_row(encoder, row_of(items))
    assert torch.equal(sample.input_ids, wanted["input_ids"][0])
    assert torch.equal(sample.supervised, wanted["labels"][0] != -100)
    torch.testing.assert_close(encoder.positions(sample), stock_positions(folder, wanted), rtol=0, atol=0)
    for item in sample.media:
        token = encoder.processor.tokenizer.convert_tokens_to_ids(
            getattr(encoder.processor, f"{item.media.kind}_token")
        )
        assert torch.equal(item.tokens, (sample.input_ids == token).nonzero()[:, 0])
        for name, value in encoder.media.tower_inputs(
            item.media
        ).items():  # A sound is padded less than by the processor.
            torch.testing.assert_close(value, wanted[name][..., : value.shape[-1]], rtol=0, atol=1e-6)
    return sample


@pytest.mark.parametrize("name", OMNI)
def test_plans_and_positions_match_the_processor_and_the_model(tmp_path, tiny, name):
    encoder, stock, chance = build(tiny(name)), AutoProcessor.from_pretrained(tiny(name)), random.Random(0)
    cases = [[], *([sound(tmp_path, samples)] for samples in (500, 15_999, 16_000, 16_161, 52_345))]
    for index in range(3):
        size = 2 * chance.randint(16, 70), 2 * chance.randint(16, 70)
        image, frames = Item("image", noise_image(tmp_path / f"{index}.png", size)), chance.randint(13, 40)
        # The sound is shorter than the pictures, as long, and longer.
        cases += [[image, video(tmp_path, frames, samples, size)] for samples in (0, frames * 1333 * (index + 1))]
    for items in cases:
        sample = assert_as_processed(tiny(name), encoder, items, stock_inputs(stock, items, size=SMALL))
        assert len(sample.media) == len(items) + sum(item.kind == "video" and item.sound is not None for item in items)


@pytest.mark.parametrize("name", OMNI)
def test_by_default_a_video_is_silent_and_of_the_size_that_the_processor_gives_it(tmp_path, tiny, name):
    items = [video(tmp_path, 12, 30_000)]
    wanted = stock_inputs(AutoProcessor.from_pretrained(tiny(name)), [items[0]._replace(sound=None)])
    assert assert_as_processed(tiny(name), build(tiny(name), {}), items, wanted).media_tokens > 2 * 128
    assert encode_row(build(tiny(name), {}, max_pixels=64 * 64), row_of(items)).media_tokens <= 2 * 5


def test_frames_that_do_not_keep_the_rate_asked_for_keep_their_true_times(tmp_path, tiny):
    encoder = build(tiny(QWEN3), {**HEARING, "videos_kwargs": {"size": SMALL, "max_frames": 4}})
    items = [video(tmp_path, 48, 128_000)]
    wanted = stock_inputs(AutoProcessor.from_pretrained(tiny(QWEN3)), items, size=SMALL, fps=0.5)
    assert_as_processed(tiny(QWEN3), encoder, items, wanted)


@pytest.mark.parametrize("name", OMNI)
def test_videos_with_and_without_sound_in_one_row_are_each_placed_as_if_alone(tmp_path, tiny, name):
    encoder, stock = build(tiny(name)), AutoProcessor.from_pretrained(tiny(name))
    if hears_all_videos_or_none(stock):
        pytest.skip("this version's processor cannot make the reference")
    items = [video(tmp_path, 12), video(tmp_path, 18, 40_000), video(tmp_path, 24)]
    sample = encode_row(encoder, row_of(items))
    assert torch.equal(sample.input_ids, stock_inputs(stock, items, size=SMALL)["input_ids"][0])
    ours, edges = encoder.positions(sample), stock.tokenizer.convert_tokens_to_ids(["<|vision_bos|>", "<|vision_eos|>"])
    starts, ends = ((sample.input_ids == edge).nonzero()[:, 0].tolist() for edge in edges)
    for item, start, end in zip(items, starts, ends, strict=True):
        alone = stock_positions(tiny(name), stock_inputs(stock, [item], size=SMALL))[:, starts[0] :]
        moved = alone[:, : end + 1 - start] - alone[0, 0] + ours[0, start - 1] + 1
        assert torch.equal(ours[:, start : end + 1], moved)


@pytest.mark.parametrize("name", OMNI)
def test_a_sound_right_after_a_video_is_interleaved_as_its_own_would_be(tmp_path, tiny, name):
    own, silent, beside = video(tmp_path, 12, 30_000), video(tmp_path, 12), sound(tmp_path, 30_000)
    wanted = stock_inputs(AutoProcessor.from_pretrained(tiny(name)), [own], size=SMALL)
    sample = assert_as_processed(tiny(name), build(tiny(name)), [silent, beside], wanted)
    assert [item.media.source for item in sample.media] == [silent.path, beside.path]
    apart = encode_row(build(tiny(name), {"videos_kwargs": {"size": SMALL}}), row_of([silent, beside]))
    assert apart.media[0].tokens[-1] < apart.media[1].extent.start


def test_truncation_keeps_a_video_and_its_sound_or_drops_both(tmp_path, tiny):
    encoder, clip = build(tiny(QWEN2_5)), video(tmp_path, 12, 30_000)
    sample = encode_row(encoder, {"messages": 2 * row_of([clip])["messages"]})
    cuts = {len(cut): cut for most in range(len(sample) + 1) if (cut := sample.cut(most))}
    assert {len(cut.media) for cut in cuts.values()} == {2, 4}
    for length, cut in cuts.items():
        assert torch.equal(encoder.positions(cut), encoder.positions(sample)[:, :length])


def test_bad_rows_and_settings_are_refused(tmp_path, tiny):
    encoder = build(tiny(QWEN2_5))
    with pytest.raises(BadSample, match=r"496000\.wav .* drop all after 30 s"):
        encode_row(encoder, row_of([sound(tmp_path, 31 * 16_000)]))
    with pytest.raises(BadSample, match=r"300\.wav is too small"):
        encode_row(encoder, row_of([sound(tmp_path, 300)]))
    with pytest.raises(BadSample, match=r"<\|audio_bos\|> token"):
        encode_row(encoder, dialogue("what is <|audio_bos|>", "a", image=Image.new("RGB", (56, 56))))
    with pytest.raises(UserError, match="Give true or false"):
        build(tiny(QWEN2_5), {"videos_kwargs": {"use_audio_in_video": "no"}})


@pytest.mark.parametrize("name", OMNI)
def test_a_sound_is_heard_the_same_in_any_company(tmp_path, tiny, name):
    encoder, thinker = build(tiny(name)), oracle.load_model(tiny(name)).thinker
    sounds = [sound(tmp_path, samples) for samples in (4000, 41_234, 9000, 16_000, 1700)]
    inputs = [encoder.media.tower_inputs(item.media) for item in encode_row(encoder, row_of(sounds)).media]
    alone = torch.cat([thinker.get_audio_features(**one).last_hidden_state for one in inputs])
    joined = {
        key: torch.cat([torch.nn.functional.pad(one[key], (0, 300 - one[key].shape[-1])) for one in inputs])
        for key in inputs[0]
    }
    together = encoder.family.modalities["audio"].features(thinker, **joined)
    torch.testing.assert_close(together.pooler_output, alone, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "frozen"), [(QWEN2_5, ()), (QWEN2_5, ("audio",)), (QWEN3, ())])
def test_counted_audio_flops_are_those_that_torch_counts(tmp_path, tiny, name, frozen):
    encoder, thinker = build(tiny(name)), oracle.load_model(tiny(name), attn_implementation="eager").thinker
    for path, parameter in thinker.named_parameters():
        parameter.requires_grad = oracle.component(path) not in frozen
    (item,) = encode_row(encoder, row_of([sound(tmp_path, 64_000)])).media
    inputs = encoder.media.tower_inputs(item.media)
    inputs["input_features"].requires_grad = not frozen  # The count makes no exception of the first layer.
    with FlopCounterMode(display=False) as counter:
        thinker.get_audio_features(**inputs).last_hidden_state.sum().backward()
    tokens, plan = len(item.tokens), item.plan
    work = Work(media_tokens=tokens, audio_tokens=tokens, audio_rows=plan.patches)
    work = work._replace(audio_attended=plan.attended, audio_stem=plan.stem)
    source = opened(tiny(name))
    counted = FlopCounter(Architecture(source.config, source.family, source.plan), frozen)(work)
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.02)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file of rows and their media. Two sounds in a row end in silence, so that the processor's padding is moot."""
    folder = tmp_path_factory.mktemp("mixed")
    image = Item("image", noise_image(folder / "a.png", (70, 90)))
    rows = [
        [sound(folder, 19_200, silence=480), image, video(folder, 16, 35_200, silence=480)],
        [],
        [sound(folder, 7777)],
        [video(folder, 13)],
        [sound(folder, 37_000)],
        [video(folder, 25, 50_001)],
        [image],
        *([[]] * 4),
    ]
    rows = [(items, "a small dog runs" + " near" * index) for index, items in enumerate(rows)]
    return write_rows(folder / "train.jsonl", [row_of(*row) for row in rows]), rows


@pytest.mark.parametrize(
    ("name", "ranks", "flags", "frozen"),
    [
        (QWEN2_5, 1, "", ()),
        (QWEN2_5, 2, "--use-torch-fsdp2 --no-packing", ()),
        (QWEN2_5, 2, "--context-parallel-size 2", ("audio", "projector")),
        (QWEN3, 1, "", ("audio",)),
        (QWEN3, 4, "--tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 2", ()),
    ],
)
def test_images_video_sound_and_video_with_sound_train_as_in_plain_hf(
    tmp_path, tiny, mixed, name, ranks, flags, frozen
):
    (path, rows), model, export = mixed, tiny(name), tmp_path / "export"
    flags += f" --seq-length 200 --global-batch-size 2 --processor-kwargs '{json.dumps(HEARING)}'"
    flags += f" --freeze {' '.join(frozen)}" if frozen else ""
    inputs = "--hf-model", model, "--train-data-path", path, "--export-hf", export
    run = train(tmp_path, *inputs, parity.BASE, flags, ranks=ranks, record=range(1, parity.STEPS + 1), reuse=True)
    run.succeeded()
    stock = AutoProcessor.from_pretrained(model)
    samples = [stock_inputs(stock, *row, size=SMALL) for row in rows]
    expected, trained = oracle.train(model, samples, [line["samples"] for line in run.steps], frozen=frozen)
    parity.assert_same_steps(run, expected)
    parity.assert_same_update(model, export, trained)

    before, after = (load_file(folder / "model.safetensors") for folder in (model, export))
    assert before.keys() == after.keys()
    kept = {key for key in before if torch.equal(before[key], after[key])}
    assert {key for key in before if not key.startswith("thinker.")} <= kept
    if frozen == ("audio",):
        assert {key.split(".")[2] for key in before.keys() - kept if "audio_tower" in key} == {"proj1", "proj2"}


def test_the_talker_and_its_voices_survive_import_training_and_export(tmp_path, tiny, mixed):
    model, imported, saved, output = tiny(QWEN2_5), tmp_path / "imported", tmp_path / "saved", tmp_path / "output"
    command(tmp_path, "import --hf-model", model, "--output", imported).succeeded()
    flags = f"--train-iters 1 --seq-length 200 --save-interval 1 --processor-kwargs '{json.dumps(HEARING)}'"
    train(tmp_path, "--load", imported, "--save", saved, "--train-data-path", mixed[0], parity.BASE, flags).succeeded()
    command(tmp_path, "export --load", saved, "--output", output).succeeded()

    assert (output / "spk_dict.pt").read_bytes() == (model / "spk_dict.pt").read_bytes()
    speaking, original = (oracle.load_model(folder, enable_audio_output=True) for folder in (output, model))
    assert speaking.speaker_map
    torch.testing.assert_close(speaking.talker.state_dict(), original.talker.state_dict(), rtol=0, atol=0)
    before, after = (load_file(folder / "model.safetensors") for folder in (model, output))
    assert {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])} == {"thinker"}
    clip = row_of(mixed[1][5][0])  # The settings are saved too.
    assert torch.equal(encode_row(build(output, {}), clip).input_ids, encode_row(build(model), clip).input_ids)


def test_a_thinker_that_was_saved_alone_trains(tmp_path, tiny, data):
    parity.assert_parity(tmp_path, tiny(QWEN2_5, thinker_only=True), data)


@pytest.mark.parametrize("name", OMNI)
def test_check_passes(tmp_path, tiny, name):
    command(tmp_path, "check --hf-model", tiny(name)).succeeded()


def test_weights_that_no_rule_initialises_do_not_show_old_memory(tiny, request):
    config = open_source(str(tiny(QWEN3))).config  # Its talker's experts have no rule.
    request.addfinalizer(functools.partial(torch.use_deterministic_algorithms, False))
    torch.use_deterministic_algorithms(True)  # New memory now holds NaN.
    weights = dict(build_random(config).named_parameters())
    assert any(name.startswith("talker.") and ".experts." in name for name in weights)
    assert [name for name, weight in weights.items() if not weight.isfinite().all()] == []
