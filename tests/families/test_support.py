"""Every family gives the numbers of plain Hugging Face in every layout that the manual promises for it."""

import functools
import itertools
import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import pretrain_vlm
from tests.support.conversations import chat, noise_image, noise_sound, write_conversations, write_rows
from tests.support.launch import train
from tests.support.layouts import cp, ep, pp, tp
from tests.support.parity import assert_parity
from tests.support.tensors import assert_identical

# One layer on the first stage sends deepstack's second addition down the pipeline.
LAYOUTS = {"1 rank": "", "TP": tp(2), "PP": f"{pp(2)} --decoder-first-pipeline-num-layers 1", "CP": cp(2), "EP": ep(2)}
TEXT_ONLY = ["llama", "qwen3_moe"]
_WITH_TOWERS = """
    idefics3 smolvlm llava llava_onevision internvl gemma3 glm4v hunyuan_vl qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe
    qwen3_5 qwen3_5_moe qwen2_5_omni qwen3_omni_moe glm4v_moe
"""
HEARING = "moss_transcribe_diarize"
MODELS = [*_WITH_TOWERS.split(), *TEXT_ONLY, "lfm2_vl", "cosmos3_omni", HEARING]
CELLS = [(model, layout) for model in MODELS for layout in LAYOUTS if layout != "EP" or "moe" in model]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_conversations(tmp_path_factory.mktemp("text") / "train.jsonl", [0] * 12)


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    return write_conversations(tmp_path_factory.mktemp("sounds") / "train.jsonl", suffix="wav")


@pytest.mark.parametrize(("model", "layout"), CELLS)
def test_family_matches_plain_hf(tmp_path, tiny, data, text, sounds, model, layout):
    rows = {HEARING: sounds, **dict.fromkeys(TEXT_ONLY, text)}.get(model, data)
    flags = f"--seq-length 256 --global-batch-size 2 {LAYOUTS[layout]}"
    run = assert_parity(tmp_path, tiny(model), rows, flags, ranks=2 if LAYOUTS[layout] else 1, steps=2)
    assert sum(line["samples"] for line in run.steps) > 4, "some pack must hold several samples"


def test_every_family_that_the_manual_lists_is_tested():
    page = (Path(__file__).parents[2] / "docs/reference/models.md").read_text()
    listed = {name.removesuffix("_thinker") for name in re.findall(r"^\| `(\w+)`", page, re.MULTILINE)}
    assert listed == set(MODELS) - set(TEXT_ONLY)


def loss_by_sample(folder, batch, token_losses):
    path = folder / f"losses{os.environ['RANK']}.safetensors"
    saved = load_file(path) if path.exists() else {}
    samples = batch.sample_of[batch.predicting].float()
    save_file({**saved, str(len(saved)): torch.stack([samples, token_losses.detach()])}, path)
    return pretrain_vlm.loss_func(batch, token_losses)


@pytest.mark.parametrize(("model", "layout"), list(zip(MODELS, itertools.cycle(["TP", "CP", "PP"]))))
def test_samples_of_a_pack_are_apart_and_untrained_weights_export_bit_for_bit(tmp_path, tiny, model, layout):
    def row(seed, words):
        media = [] if model in TEXT_ONLY else [noise_image(tmp_path / f"{seed}.png", (60, 50), seed)]
        if model == HEARING:
            media = [noise_sound(tmp_path / f"{seed}.wav", 20_000, seed)]
        return chat(f"what is {words}", f"a {words} sits near the {words} tree", *media)

    before, after = row(0, "red"), row(1, "blue")
    data = write_rows(tmp_path / "rows.jsonl", [before, row(2, "cat"), after, before, row(3, "dog"), after])
    one_pack = "--no-shuffle --no-packing --micro-batch-size 3 --seq-length 140 --train-iters 2 --lr 0 --num-workers 0"
    inputs = ("--hf-model", tiny(model), "--train-data-path", data, "--export-hf", tmp_path / "export")
    hook = functools.partial(loss_by_sample, tmp_path)
    train(tmp_path, *inputs, one_pack, LAYOUTS[layout], ranks=2, loss_func=hook, reuse=True).succeeded()

    ranks = [load_file(path) for path in tmp_path.glob("losses*")]
    (samples, first), (_, second) = (torch.cat([saved[step] for saved in ranks], 1) for step in "01")
    assert set(samples.tolist()) == {0, 1, 2}
    assert (first - second)[samples == 1].abs().max() > 1e-2
    # Not bit for bit: an expert's matmul may round otherwise when it gets other rows too.
    torch.testing.assert_close(first[samples != 1], second[samples != 1], rtol=1e-6, atol=0)
    assert_identical(tmp_path / "export", tiny(model))
    assert json.loads((tmp_path / "export/config.json").read_text()) == json.loads(
        (tiny(model) / "config.json").read_text()
    )
