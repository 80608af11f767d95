"""Both stages of pretraining from the real DINOv2 tower and SmolLM2, and other towers at tiny size."""

import json

import pytest
import torch
import transformers as tf

from tests.support import oracle, tiny_models
from tests.support.conversations import chat, noise_image, write_rows
from tests.support.launch import command, train
from tests.support.parity import assert_parity, load_weights

TOWER, LANGUAGE = "facebook/dinov2-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


def assemble(tmp_path, tower, language):
    return command(
        tmp_path, "assemble --vision-model", tower, "--language-model", language, "--output", tmp_path / "vlm"
    )


def test_real_parts_keep_their_weights_and_then_train_in_two_stages(tmp_path):
    assemble(tmp_path, TOWER, LANGUAGE).succeeded()
    model = tf.AutoModelForImageTextToText.from_pretrained(tmp_path / "vlm", dtype=torch.float32)
    processor, tokenizer = (
        tf.AutoProcessor.from_pretrained(tmp_path / "vlm"),
        tf.AutoTokenizer.from_pretrained(LANGUAGE),
    )
    for name, value in tf.AutoModel.from_pretrained(TOWER).state_dict().items():
        assert torch.equal(model.model.vision_tower.state_dict()[name], value.bfloat16().float())
    ids = processor.apply_chat_template(chat("Hello", "Hi")["messages"], tokenize=True, return_tensors="pt")
    plain = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    assert ids[0].tolist() == tokenizer.apply_chat_template(plain)["input_ids"]
    wanted = tf.AutoModelForCausalLM.from_pretrained(LANGUAGE, dtype=torch.float32)(ids).logits
    torch.testing.assert_close(model(input_ids=ids).logits[..., :-1], wanted)
    assert model.lm_head.weight is model.get_input_embeddings().weight

    command(tmp_path, "check --hf-model", tmp_path / "vlm", "--config examples/from_parts/stage1.yaml").succeeded()

    data = write_rows(tmp_path / "rows.jsonl", [chat("What?", "Noise.", noise_image(tmp_path / "a.png", (40, 40)))])
    small = json.dumps({"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}})
    flags = ("--train-data-path", data, "--seq-length 64 --train-iters 2 --num-workers 0")
    first = ("--hf-model", tmp_path / "vlm", f"--processor-kwargs '{small}' --freeze vision language --lr 1e-3")
    aligning = train(tmp_path, *flags, *first, "--export-hf", tmp_path / "aligned").succeeded().steps
    assert aligning[0]["loss"] == pytest.approx(
        oracle.evaluate(model, oracle.load_samples(tmp_path / "vlm", data, small)), rel=1e-5
    )
    changed = {
        n for n, value in load_weights(tmp_path / "aligned").items() if not torch.equal(value, model.state_dict()[n])
    }
    assert {oracle.component(name) for name in changed} == {"projector"}
    (tuning,) = (
        train(tmp_path, *flags, "--hf-model", tmp_path / "aligned", "--lr 1e-5 --train-iters 1").succeeded().steps
    )
    aligned = tf.AutoModelForImageTextToText.from_pretrained(tmp_path / "aligned", dtype=torch.float32)
    wanted = oracle.evaluate(aligned, oracle.load_samples(tmp_path / "aligned", data))
    assert tuning["loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.fixture
def language(tmp_path):
    """Untied, with no chat template, and with no room for another token."""
    tokenizer = tiny_models.tokenizer(["</s>"], add_bos=True)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(tmp_path / "language")
    tokenizer.save_pretrained(tmp_path / "language")
    return tmp_path / "language"


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_the_image_half_of_a_two_tower_model_trains_like_plain_hf(tmp_path, language, data, kind):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(tf, f"{kind}Config")(text_config=sizes, vision_config={**sizes, "image_size": 28, "patch_size": 7})
    getattr(tf, f"{kind}Model")(config).save_pretrained(tmp_path / "tower")
    square = {"height": 28, "width": 28}
    getattr(tf, f"{kind}ImageProcessor")(size=square, crop_size=square).save_pretrained(tmp_path / "tower")
    assemble(tmp_path, tmp_path / "tower", language).succeeded()
    assert_parity(tmp_path, tmp_path / "vlm", data)


def test_parts_in_the_wrong_places_are_refused(tmp_path, language):
    assemble(tmp_path, language, language).refused("--vision-model", "'llama' is not supported", "dinov2")
    assemble(tmp_path, TOWER, TOWER).refused("--language-model", "'dinov2' does not generate text")
