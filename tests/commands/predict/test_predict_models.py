"""Whatever `--hf-model` is, and in each layout, the replies are those of plain `generate`."""

import json
import re
import shutil

import peft
import pytest
from transformers import AutoProcessor

import pretrain_draft
import pretrain_vlm
from tests.support import oracle, own_forward
from tests.support.adapters import save_adapter
from tests.support.conversations import MIXED, write_conversations, write_rows
from tests.support.launch import train
from tests.support.layouts import ep, pp, tp
from tests.support.predicting import predict, predict_on_ranks
from tests.support.replies import MOST, assert_plain_replies, plain_replies, read_lines, with_many_ends
from tools.census.inputs import Row


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_conversations(tmp_path_factory.mktemp("rows") / "rows.jsonl", MIXED[:7])


@pytest.fixture(scope="module")
def llava(tiny, tmp_path_factory):
    return with_many_ends(tiny("llava"), tmp_path_factory.mktemp("llava") / "model")


def merged(adapted, model, folder):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("model*"))
    adapted.merge_and_unload().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("ranks", "layout"), [(2, ep(2)), (2, pp(2)), (4, tp(2))], ids=["ep", "pp", "tp-dp"])
def test_each_layout_gives_plain_replies_and_its_ranks_agree_to_skip_a_row(tiny, tmp_path, ranks, layout):
    data = write_conversations(tmp_path / "rows.jsonl", MIXED[:7])
    model, output = with_many_ends(tiny("qwen3_vl_moe"), tmp_path / "model"), tmp_path / "out.jsonl"
    wanted, image = plain_replies(model, data), tmp_path / "rows-2-1.png"
    image.write_bytes(image.read_bytes()[:-999])  # Its header is whole, so only the rank that decodes it can tell.
    predict_on_ranks(ranks, model, data, output, layout, "--on-bad-sample skip").succeeded()
    lines, wanted[2] = read_lines(output), (None, False)
    assert [(line["prediction"], line["ended"]) for line in lines] == wanted
    assert image.name in lines[2]["skipped"]


def test_an_adapter_of_plain_peft_finds_its_base_or_is_told_it(llava, rows, tmp_path, capsys):
    base, adapter = shutil.copytree(llava, tmp_path / "base"), tmp_path / "adapter"
    plain = merged(save_adapter(base, adapter, modules_to_save=["multi_modal_projector"]), base, tmp_path / "merged")
    predict(adapter, rows, tmp_path / "a.jsonl")
    assert_plain_replies(tmp_path / "a.jsonl", plain, rows)

    shutil.rmtree(base)
    with pytest.raises(SystemExit):
        predict(adapter, rows, tmp_path / "b.jsonl")
    assert f"Give the base as --hf-model, with --lora-load {adapter}" in capsys.readouterr().err
    predict(llava, rows, tmp_path / "b.jsonl", "--lora-load", adapter, "--own-forward")
    assert_plain_replies(tmp_path / "b.jsonl", plain, rows)


def test_the_best_checkpoint_replies_as_its_export_and_the_latest_does_not(llava, rows, tmp_path):
    flags = "--seq-length 256 --train-iters 2 --num-workers 0 --lr 3e-3 --lr-decay-style constant --save-interval 1"
    run = ("--save", tmp_path / "run", "--export-hf", tmp_path / "export")
    run += ("--valid-data-path", rows, "--eval-interval 1 --best-metric loss --best-metric-mode max")
    train(tmp_path, "--hf-model", llava, "--train-data-path", rows, flags, *run, reuse=True).succeeded()
    predict(tmp_path / "run", rows, tmp_path / "last.jsonl")
    predict(llava, rows, tmp_path / "first.jsonl", "--load", tmp_path / "run", "--ckpt-step best")  # the highest loss
    assert_plain_replies(tmp_path / "first.jsonl", tmp_path / "export", rows)
    first, last = (read_lines(tmp_path / name) for name in ("first.jsonl", "last.jsonl"))
    assert first[0]["model"].endswith("iter_0000001")
    assert [line["prediction"] for line in first] != [line["prediction"] for line in last]


def test_an_adapter_with_tokens_of_its_own_replies_alike_from_its_checkpoint_and_its_export(llava, tmp_path):
    rows = write_conversations(tmp_path / "rows.jsonl", MIXED[:7])
    rows.write_text(rows.read_text().replace('"text": "', '"text": "<a><b>'))
    flags = "--seq-length 256 --train-iters 2 --num-workers 0 --lr 1e-2 --lora-rank 2 --add-tokens <a> <b>"
    run = ("--save", tmp_path / "run", "--export-hf", adapter := tmp_path / "adapter")
    train(tmp_path, "--hf-model", llava, "--train-data-path", rows, flags, *run, reuse=True).succeeded()
    base, processor = oracle.load_model(llava), AutoProcessor.from_pretrained(adapter)
    base.resize_token_embeddings(max(len(processor.tokenizer), base.config.text_config.vocab_size))
    plain = merged(peft.PeftModel.from_pretrained(base, adapter), llava, tmp_path / "merged")
    processor.save_pretrained(plain)
    shutil.copy(adapter / "generation_config.json", plain)
    for number, (model, *flags) in enumerate([(tmp_path / "run",), (adapter,), (adapter, "--own-forward")]):
        predict(model, rows, output := tmp_path / f"{number}.jsonl", *flags)
        assert_plain_replies(output, plain, rows)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("draft", "--draft-layers 1 --draft-block-size 4"),
        ("draft", "--draft-layers 1 --draft-block-size 4 --draft-format transformers"),
        ("classifier", "--task classification --num-labels 2"),
        ("classifier", "--task classification --num-labels 2 --lora-rank 2"),
    ],
)
def test_a_draft_or_a_classifier_is_refused_as_what_it_is(tiny, tmp_path, capsys, kind, flags):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "what is it", "answer": "a red bird", "label": 1}] * 8)
    folders, main = (
        (tmp_path / "saved", tmp_path / "export"),
        pretrain_draft.main if kind == "draft" else pretrain_vlm.main,
    )
    run = "--hf-model", tiny("llama"), "--train-data-path", data, "--seq-length 128 --train-iters 1 --lr 1e-3", flags
    train(tmp_path, *run, "--save", folders[0], "--export-hf", folders[1], main=main, reuse=True).succeeded()
    for folder in folders:
        with pytest.raises(SystemExit):
            predict(folder, data, tmp_path / "out.jsonl")
        assert re.search(rf"error: {folder}\S* holds a {kind}, which writes no replies", capsys.readouterr().err)


def test_a_setting_that_the_engine_lacks_goes_through_transformers(tiny, rows, tmp_path, capsys):
    model = with_many_ends(tiny("qwen2_5_vl"), tmp_path / "model", min_new_tokens=5)
    predict(model, rows, tmp_path / "out.jsonl", "--json")
    assert_plain_replies(tmp_path / "out.jsonl", model, rows)
    printed = capsys.readouterr()
    assert "sets `min_new_tokens`" in printed.err and json.loads(printed.out)["rows"] == 7
    with pytest.raises(SystemExit):
        predict(model, rows, tmp_path / "out.jsonl", pp(2))
    assert "--pipeline-model-parallel-size does not apply" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mllama"])
def test_a_model_that_runs_through_its_own_forward_gives_plain_replies(any_type, tmp_path, name):
    folder = any_type(name)
    predict(folder, data := folder / "data/train.jsonl", tmp_path / "out.jsonl", "--html", tmp_path / "page.html")
    model, processor, rows = own_forward.load(folder), AutoProcessor.from_pretrained(folder), read_lines(data)
    for number, (row, line) in enumerate(zip(rows, read_lines(tmp_path / "out.jsonl"), strict=True)):
        media = Row(folder / "data", row["messages"][0]["content"][0]["type"], 2 * number // len(rows)).media()
        owner = processor if processor.chat_template else processor.tokenizer
        text = owner.apply_chat_template(row["messages"][:1], tokenize=False, add_generation_prompt=True)
        inputs = processor(text=[text], return_tensors="pt", **media)
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=MOST)[0, inputs["input_ids"].shape[1] :]
        assert line["prediction"] == processor.decode(tokens[:-1] if line["ended"] else tokens)
    predict(folder, data, tmp_path / "bf16.jsonl", "--bf16 --max-samples 2")
    assert [line["row"] for line in read_lines(tmp_path / "bf16.jsonl")] == [f"{data}, line {n}" for n in (1, 2)]
