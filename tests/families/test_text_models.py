"""A language model is the case with no tower."""

import shutil

import pytest
import tokenizers
from PIL import Image
from transformers import AutoTokenizer

from megamm.errors import BadSample, UserError
from tests.families.test_plans import build
from tests.support.conversations import TEXT_ONLY, write_conversations, write_rows
from tests.support.labels import dialogue, encode_row, supervised_texts
from tests.support.launch import command, train


@pytest.fixture
def base_model(tmp_path, tiny):
    """It has no chat template, and its tokenizer adds the BOS token."""
    folder = shutil.copytree(tiny("llama"), tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    core.save(str(folder / "tokenizer.json"))
    return folder


def test_a_base_model_takes_documents_and_no_conversation_or_image(base_model):
    encoder = build(base_model)
    assert supervised_texts(encoder, {"text": "the cat"}) == ["the cat<|im_end|>"]
    with pytest.raises(BadSample, match="no chat template"):
        encode_row(encoder, dialogue("what", "a"))
    with pytest.raises(BadSample, match="takes only text"):
        encode_row(encoder, dialogue("what", "a", image=Image.new("RGB", (9, 9))))


def test_a_given_template_makes_the_tokenizers_own_tokens_and_is_exported(tmp_path, base_model):
    template = "{% for message in messages %}{{ message.content + eos_token }}{% endfor %}"
    row = dialogue("what is", "the cat")
    data = write_rows(tmp_path / "data.jsonl", [row])
    flags = ["--hf-model", base_model, "--train-data-path", data, "--export-hf", tmp_path / "export"]
    steps = "--seq-length 32 --train-iters 1 --lr 1e-3 --num-workers 0 --no-packing --global-batch-size 1"
    run = train(tmp_path, *flags, f"--chat-template '{template}'", steps).succeeded()
    exported = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported.chat_template == template
    assert run.steps[0]["tokens"] == len(exported.apply_chat_template(row["messages"])["input_ids"])


def test_a_missing_tokenizer_is_refused(tmp_path, tiny):
    folder = shutil.copytree(tiny("qwen3_moe"), tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(UserError, match="its tokenizer cannot be loaded"):
        build(folder)


def test_check_needs_no_template(tmp_path, base_model):
    command(tmp_path, "check --hf-model", base_model).succeeded()


def test_inspect_shows_the_rows(tmp_path, tiny):
    data, page = write_conversations(tmp_path / "data.jsonl", TEXT_ONLY), tmp_path / "page.html"
    flags = ["--hf-model", tiny("llama"), "--train-data-path", data, "--output", page]
    run = command(tmp_path, "inspect --seq-length 140 --num-workers 0", *flags).succeeded()
    assert "12 of 12 rows" in run.outputs[0]
    assert "im_start" in page.read_text()
