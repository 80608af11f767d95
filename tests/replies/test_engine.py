"""Replies from the weights in memory are those of plain `generate` on the export, in each layout."""

import json

import pytest
from transformers import AutoProcessor

from tests.families.test_omni import HEARING, SMALL, Item, row_of, sound, stock_inputs, video
from tests.support.conversations import MIXED, noise_image, write_conversations, write_rows
from tests.support.launch import train
from tests.support.layouts import FSDP, FULL, INTERLEAVED, OVERLAPPED, SP, TP_OVERLAP, cp, ep, pp, tp
from tests.support.replies import GENERATING, assert_plain_replies, with_many_ends
from tests.support.reply_logits import LogitRecorder, recorded_logits

TEXT_ONLY = ("gpt_oss", "gemma2", "llama4_text", "deepseek_v3")
PENALTIES = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "suppress_tokens": list(range(40, 80))}
BANS = {
    "bad_words_ids": [[first, second] for first in range(200) for second in range(first % 4, 200, 4)],
    "begin_suppress_tokens": list(range(0, 400, 2)),
}
CASES = {
    "deepstack-interleaved": ("qwen3_vl", f"{pp(2)} {INTERLEAVED}", 2, {}),
    "linear-attention-tp": ("qwen3_5", f"{tp(2)} {TP_OVERLAP}", 2, PENALTIES),
    "window-cp": ("gemma3", f"{cp(2, 'p2p')} {OVERLAPPED}", 2, {}),
    "sinks-tp-ep": ("gpt_oss", f"{tp(2)} {SP} {ep(2)}", 2, PENALTIES),
    "lora": ("llava", f"{FULL} --lora-rank 4 --merge-lora", 1, PENALTIES),
    "caps": ("gemma2", "--fixed-shapes", 1, {}),
    "chunks": ("llama4_text", "", 1, {}),
    "latent": ("deepseek_v3", "", 1, BANS),
}


def generate(folder, model, data, *flags, ranks=1):
    inputs = ("--hf-model", model, "--train-data-path", data, "--valid-data-path", data)
    outputs = ("--export-hf", folder / "export", "--eval-predictions", folder / "replies.jsonl")
    train(
        folder, *inputs, *outputs, GENERATING, *flags, ranks=ranks, reuse=True, callbacks=[LogitRecorder(folder)]
    ).succeeded()
    return folder / "replies.jsonl", folder / "export", data


@pytest.mark.parametrize(("name", "flags", "ranks", "settings"), CASES.values(), ids=CASES)
def test_replies_are_plain_generates(tmp_path, tiny, name, flags, ranks, settings):
    data = write_conversations(tmp_path / "rows.jsonl", [0] * 9 if name in TEXT_ONLY else MIXED[:9])
    model = with_many_ends(tiny(name), tmp_path / "model", **settings)
    found = generate(tmp_path, model, data, flags, ranks=ranks)
    assert_plain_replies(*found, logits=recorded_logits(tmp_path))


def test_videos_and_sounds_get_plain_generates_replies_though_ranks_differ_in_their_kinds(tmp_path, tiny):
    model = with_many_ends(tiny("qwen3_omni_moe"), tmp_path / "model")
    image = Item("image", noise_image(tmp_path / "image.png", (64, 48)))
    rows = [[video(tmp_path, 12, 30_000)], [sound(tmp_path, 19_200), image], [], [video(tmp_path, 13)], [image]]
    data = write_rows(tmp_path / "rows.jsonl", map(row_of, rows))
    found = generate(tmp_path, model, data, FSDP, ep(2), f"--processor-kwargs '{json.dumps(HEARING)}'", ranks=2)

    def prompt(items):
        inputs = stock_inputs(AutoProcessor.from_pretrained(model), items, size=SMALL)
        start = int((inputs.pop("labels")[0] != -100).nonzero()[0])
        return inputs | {name: inputs[name][:, :start] for name in ("input_ids", "attention_mask")}

    assert_plain_replies(*found, map(prompt, rows), recorded_logits(tmp_path))
