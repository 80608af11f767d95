"""Trained drafts in real speculative decoding: megamm's, the `dflash` package's and transformers'."""

import functools
import json

import pytest
from transformers import AutoProcessor, MuseGlimmerAssistantModel

import pretrain_draft
from megamm.commands.evaluate_draft.decoding import ROLLS_BACK_STATES
from tests.support import oracle
from tests.support.conversations import chat, noise_image, write_rows
from tests.support.launch import command, train

SMALL = "--draft-layers 1 --draft-block-size 4 --draft-taps 2 --seq-length 400 --num-workers 0"
NEW_TOKENS = 25


def train_draft(parent, model, data, *flags):
    inputs = ("--hf-model", model, "--train-data-path", data, "--export-hf", parent / "z-lab")
    return train(parent, *inputs, SMALL, *flags, main=pretrain_draft.main).succeeded()


def evaluate(parent, model, draft, data, *flags):
    return command(parent, "evaluate-draft --json --hf-model", model, "--draft", draft, "--data-path", data, *flags)


def report_of(outcome):
    return json.loads(outcome.succeeded().outputs[0].splitlines()[-1])


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny):
    """A target that has learnt two replies by heart, one to a picture, and drafts that have learnt more or less."""
    folder = tmp_path_factory.mktemp("study")
    picture = noise_image(folder / "picture.png", (40, 40))
    rows = [
        chat("what is", "the red cat sits near a small house the blue dog runs near a tree the cat is small a dog is"),
        chat("what", "a blue house is near the small tree a red dog sits the cat runs near the red house", picture),
    ]
    rows = write_rows(folder / "rows.jsonl", rows)
    source, target = tiny("llava_qwen3"), folder / "target"
    _, model = oracle.train(source, oracle.load_samples(source, rows), [2] * 25, lr=1e-2, keep_gradients=())
    model.save_pretrained(target)
    AutoProcessor.from_pretrained(source).save_pretrained(target)

    def draft(steps, lr):
        (parent := folder / f"draft-{steps}").mkdir()
        flags = f"--train-iters {steps} --lr {lr} --lr-decay-style constant --valid-data-path {rows}"
        run = train_draft(parent, target, rows, flags, "--save", parent / "saved")
        layout = ("--draft-format transformers --output", parent / "transformers")
        command(parent, "export --load", parent / "saved", *layout).succeeded()
        return parent, run.lines[-1]

    return target, rows, {"random": draft(1, 0), "partly": draft(25, 1e-2), "trained": draft(70, 2e-2)}


def prompt(target, rows, number):
    sample = oracle.load_samples(target, rows)[number]
    length = int((sample["labels"][0] != -100).nonzero()[0])
    return {name: x if name == "pixel_values" else x[:, :length] for name, x in sample.items() if name != "labels"}


def rounds_of(model, decode):
    calls = []
    with model.register_forward_hook(lambda *_: calls.append(1)):
        return decode().tolist(), len(calls) - 1


@pytest.mark.parametrize("client", ["dflash", "transformers"])
def test_outside_clients_write_the_greedy_reply_in_fewer_rounds_with_a_trained_draft(study, client):
    target, rows, drafts = study
    model, inputs = oracle.load_model(target), prompt(target, rows, int(client == "transformers"))
    greedy = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
    count = greedy.shape[1] - inputs["input_ids"].shape[1]

    def decode(folder):
        if client == "transformers":
            assistant = MuseGlimmerAssistantModel.from_pretrained(folder / "transformers")
            options = {"assistant_model": assistant, "speculation_type": "dflash"}
            return model.generate(**inputs, **options, do_sample=False, max_new_tokens=count)
        dflash = pytest.importorskip("dflash.model", reason="install it with: pip install --no-deps dflash")
        draft, info = dflash.DFlashDraftModel.from_pretrained(folder / "z-lab", output_loading_info=True)
        assert not any(info.values()), info
        return draft.spec_generate(model, inputs["input_ids"], count, None, 0.0)

    (random, slow), (trained, fast) = (
        rounds_of(model, functools.partial(decode, drafts[name][0])) for name in ("random", "trained")
    )
    assert random == trained == greedy.tolist()
    assert count > 15 and slow > 0.8 * count and fast < 0.35 * count


def test_decoding_measures_the_accepted_length_that_training_predicts(tmp_path, study):
    target, rows, drafts = study
    rates = []
    for name, layout in (("partly", "transformers"), ("trained", "z-lab")):
        folder, validation = drafts[name]
        report = report_of(evaluate(tmp_path, target, folder / layout, rows))
        assert report["identical"] is True and report["speedup"] > 0
        assert report["tokens_per_round"] == pytest.approx(validation["valid_accepted_length"], rel=1e-6)
        rates.append(report["tokens_per_round"])
    assert 1.2 < rates[0] < 3 < rates[1]


@pytest.mark.parametrize("name", ["hunyuan_vl", "qwen3_5", "gemma3"])
def test_the_cache_is_rolled_back_with_several_axes_linear_attention_and_windows(tmp_path, tiny, data, name):
    train_draft(tmp_path, tiny(name), data, "--train-iters 1 --lr 0 --draft-anchors 1")
    outcome = evaluate(tmp_path, tiny(name), tmp_path / "z-lab", data, "--max-samples 2 --max-new-tokens 12")
    if name == "qwen3_5" and not ROLLS_BACK_STATES:
        outcome.refused("cannot roll back linear attention")
        return
    report = report_of(outcome)
    assert report["identical"] is True and report["rounds"] > 12


def test_a_wrong_draft_or_row_is_named(tmp_path, tiny, study):
    target, rows, drafts = study
    draft = drafts["random"][0] / "z-lab"
    bad = write_rows(tmp_path / "bad.jsonl", [chat("what", "is"), chat("what", "is", "gone.png")])
    for model, folder, data, phrase in [
        (target, target, rows, "is not a DFlash draft's config"),
        (tiny("llama", hidden_size=16), draft, rows, "Use the target that it was made for"),
        (target, draft, bad, "bad.jsonl"),
    ]:
        evaluate(tmp_path, model, folder, data).refused(phrase)
