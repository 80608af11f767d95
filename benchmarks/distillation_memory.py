"""Peak memory of a distillation step as tokens and vocabulary grow: `python -m benchmarks.distillation_memory`.

Student and teacher are narrow random language models, so that logits would be nearly all of the memory. Every token is
supervised. Each figure comes from a process of its own.
"""

import itertools
import json
import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tokenizers
import torch
import transformers as tf

import pretrain_vlm

VOCABULARIES, TOKENS = (38_000, 152_000), (512, 2048)


def write_model(folder: Path, vocabulary: int, width: int) -> Path:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 2}
    tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=vocabulary, **sizes)).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0, "word": 1}, "word"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end").save_pretrained(folder)
    return folder


def with_megamm(student: Path, teacher: Path, tokens: int) -> tuple[float, int]:
    data, metrics = student / "text.jsonl", student / f"metrics{tokens}.jsonl"
    data.write_text(json.dumps({"text": "word " * (tokens - 1)}))
    flags = ["--hf-model", student, "--teacher-model", teacher, "--train-data-path", data, "--metrics-file", metrics]
    flags += f"--seq-length {tokens} --train-iters 1 --lr 1e-5 --num-workers 0".split()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    pretrain_vlm.main(list(map(str, flags)))
    return json.loads(metrics.read_text())["loss"], peak_bytes()


def with_full_logits(student: Path, teacher: Path, tokens: int) -> tuple[float, int]:
    tf.logging.disable_progress_bar()
    model, frozen = map(tf.AutoModelForCausalLM.from_pretrained, (student, teacher))
    ids = torch.tensor([[1] * (tokens - 1) + [0]])
    with torch.no_grad():
        theirs = frozen(ids).logits[0, :-1].log_softmax(1)
    ours = model(ids).logits[0, :-1].log_softmax(1)
    divergence = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    loss = (torch.nn.functional.nll_loss(ours, ids[0, 1:]) + divergence) / 2
    loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    return loss.item(), peak_bytes()


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    tf.logging.disable_progress_bar()
    print(f"{'vocabulary':>10}{'tokens':>8}{'megamm GiB':>12}{'full logits GiB':>17}{'ratio':>7}{'losses':>20}")
    with tempfile.TemporaryDirectory() as name:
        for vocabulary, tokens in itertools.product(VOCABULARIES, TOKENS):
            models = [write_model(Path(name) / f"{vocabulary}-{width}", vocabulary, width) for width in (32, 64)]
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
                sides = [pool.submit(side, models[0], models[1], tokens) for side in (with_megamm, with_full_logits)]
                (loss, ours), (plain_loss, theirs) = (side.result() for side in sides)
            memory = f"{ours / 2**30:>12.2f}{theirs / 2**30:>17.2f}{ours / theirs:>7.2f}"
            print(f"{vocabulary:>10,}{tokens:>8,}{memory}{loss:>10.5f}{plain_loss:>10.5f}", flush=True)


if __name__ == "__main__":
    main()
