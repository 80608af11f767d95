"""Rows a second of megamm's generation, beside transformers' batched `generate`, on a CPU or on one GPU.

A SmolVLM reads pages whose numbers of words are log-normal. Both sides run in this process, on the same threads and in
the same dtype, and each reads and processes its own images within its time. A sweep finds each side's fastest setting,
and those two then take turns.
"""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as tf
from PIL import Image, ImageDraw, ImageFont

from examples.draft.sentences import random_sentences
from megamm.commands.predict.flags import as_config, parse_flags
from megamm.commands.predict.model import find_model
from megamm.data.encoding.encoder import Encoder
from megamm.data.setup import DataSetup
from megamm.hf.source import HFSource
from megamm.kernels.upload import upload
from megamm.parallel.layout import Layout
from megamm.replies.engine import Engine, Reply
from megamm.replies.greedy import Greedy
from megamm.replies.prompts import make_prompt, question_and_reference
from megamm.replies.settings import end_tokens
from megamm.training.inference import each_rank_alone, engine_for
from megamm.training.ranks.job import Job
from megamm.training.setup.datasets import datasets_from_flags
from megamm.training.setup.model import compute_dtype
from megamm.training.setup.starting_point import download_weights, open_weights

_PROCESSOR = {"do_image_splitting": False, "size": {"longest_edge": 512}}  # one tile of the model's own size
_QUESTION, _MOST_TOKENS = "Extract the text.", 256  # the default of --eval-max-new-tokens
_MARK = -1  # ends a reply of fixed length

type Replies = list[list[int]]


class Pages(NamedTuple):
    images: list[Path]
    lengths: list[int] | None  # at which the replies are made to end, where the weights are random


class Result(NamedTuple):
    seconds: float
    replies: Replies


class Side(NamedTuple):
    name: str
    generate: Callable[[int], Replies]  # to that many of the first pages

    def run(self, count: int) -> Result:
        start = time.perf_counter()
        replies = self.generate(count)  # They are on the host, so the device has finished.
        return Result(time.perf_counter() - start, replies)


def write_pages(folder: Path, count: int, fixes_lengths: bool) -> Pages:
    chance, font, rows, lengths = random.Random(0), ImageFont.load_default(26), [], []
    for number in range(count):
        words = random_sentences(chance, 12).split()
        lengths.append(min(90, 2 + int(24 * chance.lognormvariate(0, 0.8))))
        text, page = textwrap.fill(" ".join(words[: lengths[-1]]), 38), Image.new("RGB", (512, 512), "white")
        ImageDraw.Draw(page).multiline_text((12, 12), text, "black", font, spacing=6)
        page.save(folder / f"{number}.png")
        rows.append(json.dumps({"image": f"{number}.png", "question": _QUESTION, "answer": text}) + "\n")
    (folder / "pages.jsonl").write_text("".join(rows))
    return Pages([folder / f"{number}.png" for number in range(count)], lengths if fixes_lengths else None)


def write_random_model(source: str, folder: Path) -> str:
    torch.manual_seed(0)
    tf.AutoModelForImageTextToText.from_config(tf.AutoConfig.from_pretrained(source)).save_pretrained(folder)
    tf.GenerationConfig.from_pretrained(source).save_pretrained(folder)
    tf.AutoProcessor.from_pretrained(source).save_pretrained(folder)
    return str(folder)


class Transformers:
    def __init__(self, name: str, dtype: torch.dtype, device: torch.device, pages: Pages, compiles: bool) -> None:
        self._model: Any = tf.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device).eval()
        self._processor, self._pages = tf.AutoProcessor.from_pretrained(name, **_PROCESSOR), pages
        self._processor.tokenizer.padding_side = "left"
        self._model.generation_config.disable_compile = not compiles

    def side(self, size: int, cache: str) -> Side:
        def generate(count: int) -> Replies:
            return [reply for rows in itertools.batched(range(count), size) for reply in self._batch(rows, cache)]

        return Side(f"transformers, batches of {size}, {cache} cache", generate)

    @torch.inference_mode()
    def _batch(self, rows: Sequence[int], cache: str) -> Replies:
        model, (paths, lengths) = self._model, self._pages
        question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]
        text = self._processor.apply_chat_template(question, add_generation_prompt=True)
        images = [[Image.open(paths[row]).convert("RGB")] for row in rows]
        inputs = self._processor(text=[text] * len(rows), images=images, padding=True, return_tensors="pt")
        inputs, start = inputs.to(model.device, model.dtype), inputs["input_ids"].shape[1]
        options: dict[str, Any] = {"do_sample": False, "max_new_tokens": _MOST_TOKENS, "cache_implementation": cache}
        if lengths is not None:
            stops = start + torch.tensor([lengths[row] for row in rows], device=model.device)
            options |= {"eos_token_id": None, "stopping_criteria": [lambda ids, *_, **__: ids.shape[1] >= stops]}
        written = model.generate(**inputs, **options)[:, start:].tolist()
        if lengths is not None:
            return [reply[: lengths[row]] for row, reply in zip(rows, written, strict=True)]
        end = model.generation_config.eos_token_id
        return [reply[: reply.index(end) + 1] if end in reply else reply for reply in written]


class Megamm:
    def __init__(self, engine: Engine, source: HFSource, setup: DataSetup, pages: Pages) -> None:
        self._engine, self._setup, self._lengths = engine, setup, pages.lengths
        self._greedy, self._end_tokens = Greedy(source, "this benchmark"), end_tokens(source, setup.encoder)

    def side(self, rows: int) -> Side:
        return Side(f"megamm, {rows} rows at once", lambda count: self._generate(count, rows))

    def _generate(self, count: int, rows: int) -> Replies:
        setup = self._setup
        questions = (question_and_reference(setup.encoder, setup.datasets["pages"][row])[0] for row in range(count))
        prompts = (make_prompt(setup, row, question, Layout()) for row, question in enumerate(questions))
        if self._lengths is None:
            replies = self._engine.generate(prompts, self._greedy, self._end_tokens, _MOST_TOKENS, rows)
        else:
            replies = self._engine.generate(prompts, self._ending_on_time, {_MARK}, _MOST_TOKENS, rows)
        return [reply.tokens for reply in sorted(replies, key=lambda reply: reply.key)]

    def _ending_on_time(self, logits: torch.Tensor, replies: Sequence[Reply]) -> torch.Tensor:
        assert self._lengths is not None
        is_last = torch.tensor([len(reply.tokens) + 1 == self._lengths[reply.key] for reply in replies])
        return self._greedy(logits, replies).masked_fill(upload(is_last, logits.device), _MARK)


@contextlib.contextmanager
def open_megamm(name: str, args: argparse.Namespace, folder: Path, pages: Pages, job: Job) -> Iterator[Megamm]:
    """Starts the engine as `megamm predict` does."""
    flags = ["--hf-model", name, "--processor-kwargs", json.dumps(_PROCESSOR), "--seq-length", "4096"]
    flags += ["--data-path", str(folder / "pages.jsonl"), "--output", str(folder / "unused.jsonl")]
    config = as_config(parse_flags([*flags, "--bf16"] if args.bf16 else flags), 0, 1)
    config = config.with_values(fused_kernels="on" if args.compile else "off")
    model, dataset = find_model(config), datasets_from_flags(config.data)[0]
    source = model.start.source
    assert dataset is not None
    encoder = Encoder(model.processor, source.family, source.skeleton, config.data.seq_length)
    setup = DataSetup({"pages": dataset}, encoder, config.data.seq_length, "token", compute_dtype(args.bf16))
    download_weights([model.start], config)
    job.take_device(None)
    group = job.start_process_groups(timedelta(hours=1))
    weights, ranks = open_weights(model.start, model.architecture, config, group), each_rank_alone(config, job.device)
    with engine_for(config, source, model.architecture, weights, setup, ranks) as engine:
        yield Megamm(engine, source, setup, pages)
    job.finish(group)


def fastest(sides: Sequence[Side], count: int, warm_up: int, swept: dict[Side, Result]) -> Side:
    for side in sides:
        side.generate(warm_up)
        swept[side] = result = side.run(count)
        print(f"{side.name:<48}{count / result.seconds:>9.3f}{sum(map(len, result.replies)):>9}", flush=True)
    return min(sides, key=lambda side: swept[side].seconds)


def race(args: argparse.Namespace, ours: Megamm, theirs: Transformers) -> None:
    count, swept = args.pages, dict[Side, Result]()
    warm_up = count if args.compile else min(count, 2)  # Each shape must have been compiled.
    print(f"\n{'sweep':<48}{'rows/s':>9}{'tokens':>9}")
    own = fastest([ours.side(rows) for rows in args.rows], count, warm_up, swept)
    others = [theirs.side(size, cache) for size in args.batch_sizes for cache in ("dynamic", "static")]
    other = fastest(others, count, warm_up, swept)
    report_agreement(swept, own, other, is_exact=not args.bf16)

    ratios = []
    for _ in range(args.rounds):
        one, another = count / own.run(count).seconds, count / other.run(count).seconds
        print(f"in turn: megamm {one:.3f} rows/s, transformers {another:.3f}", flush=True)
        ratios.append(one / another)
    spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
    print(f"\n{own.name}: {statistics.median(ratios):.2f} times the rows a second of {other.name} ({spread})")


def report_agreement(swept: dict[Side, Result], own: Side, other: Side, is_exact: bool) -> None:
    """In bf16 rounding tips near ties, so transformers' other settings show how much agreement there can be."""
    wanted = swept[other].replies
    lengths = sorted(map(len, wanted))
    print(f"replies of {lengths[0]} to {lengths[-1]} tokens, median {statistics.median(lengths):.0f}. Equal to them:")
    for side, (_, replies) in swept.items():
        # The last token of a fixed length is only a mark on megamm's side.
        equal = sum(
            one[:-1] == another[:-1] and one[-1] in (another[-1], _MARK)
            for one, another in zip(replies, wanted, strict=True)
        )
        if side != other:
            print(f"{side.name:<48}{equal:>5} of {len(wanted)}")
        if side == own and is_exact and equal < len(wanted):
            sys.exit("the two did not reply alike")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--hf-model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="A SmolVLM model, or its folder.")
    add("--random-weights", action="store_true", help="Needs no weights. Each reply has a token for each word.")
    add("--bf16", action="store_true")
    add("--compile", action="store_true", help="megamm's --fused-kernels, and on a GPU the static cache's passes.")
    add("--pages", type=int, default=32, help="Default: 32.")
    add("--rows", type=int, nargs="+", default=[32], help="megamm's --eval-generate-rows. Default: 32.")
    add(
        "--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8], help="transformers'. A GPU wants more than 1 2 4 8."
    )
    add("--rounds", type=int, default=3, help="Turns of the two winners. Default: 3.")
    return parser.parse_args()


def main() -> None:
    args, job = parse(), Job()
    tf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pages = write_pages(folder, args.pages, args.random_weights)
        model = write_random_model(args.hf_model, folder / "model") if args.random_weights else args.hf_model
        with open_megamm(model, args, folder, pages, job) as ours:
            race(args, ours, Transformers(model, compute_dtype(args.bf16), job.device, pages, args.compile))


if __name__ == "__main__":
    main()
