"""The loop of `megamm evaluate-draft`: each prompt is decoded both ways, one after the other."""

import dataclasses
import json
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from megamm.commands.evaluate_draft.decoding import Decoder
from megamm.commands.evaluate_draft.flags import parse_flags
from megamm.commands.evaluate_draft.loading import load_decoder, open_encoder, open_whole_draft
from megamm.commands.rows import open_data
from megamm.data.encoding.encoder import Encoder
from megamm.data.loader.skipped_rows import Policy, SkippedRows
from megamm.data.sources.dataset import Dataset
from megamm.errors import BadSample, UserError
from megamm.hf.source import open_source, refuse_own_forward
from megamm.replies.rows import Row, apply_policy, as_prompts, prompt_of, say
from megamm.replies.stock.inputs import EncodedRow, encode_prompt, model_inputs, on_device
from megamm.training.watching.hardware import synchronize


def run(argv: Sequence[str]) -> None:
    flags = parse_flags(argv)
    dataset = as_prompts(open_data(flags.data, flags.inputs))
    source = open_source(flags.model, flags.inputs.trust_remote_code, flags.revision)
    refuse_own_forward(source, "megamm evaluate-draft")
    stored = open_whole_draft(flags, source)
    encoder = open_encoder(flags, source, stored)
    items = [_item(dataset, Row(number), encoder) for number in range(len(dataset))[: flags.max_samples]]
    apply_policy(SkippedRows("input", len(dataset), Policy(say=say)), dataset, [item.row for item in items])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    total = Counter[str]()
    try:
        decoder = load_decoder(flags, source, stored, encoder, device)
        _compare(decoder, *_inputs(dataset, items[0], encoder, device), most=2)  # The first call of a kernel is slow.
        for item in tqdm(items, desc="decoding", unit="row", disable=None):
            total.update(_compare(decoder, *_inputs(dataset, item, encoder, device), flags.max_new_tokens))
    except torch.OutOfMemoryError:
        raise UserError(f"{device} is out of memory. Lower --max-pixels, or pass --bf16.") from None
    report = {
        "tokens_per_round": (total["tokens"] - len(items)) / total["rounds"] if total["rounds"] else None,
        "speedup": total["plain_seconds"] / total["speculative_seconds"],
        "identical": not total["differing"],
        "samples": len(items),
        "block_size": decoder.draft.spec.block_size,
        **total,
    }
    print(json.dumps(report) if flags.json else _in_words(report))


def _item(dataset: Dataset, row: Row, encoder: Encoder) -> EncodedRow:
    try:
        return encode_prompt(encoder, row, prompt_of(row.read(dataset), None))
    except BadSample as error:
        raise UserError(f"{dataset.where(row.number)}: {error}") from None


def _inputs(dataset: Dataset, item: EncodedRow, encoder: Encoder, device: torch.device) -> tuple[Any, torch.Tensor]:
    _, inputs = model_inputs(encoder, [item], "left")
    if item.row.fault:
        raise UserError(f"{dataset.where(item.row.number)}: {item.row.fault[1]}")
    positions = encoder.positions(dataclasses.replace(item.encoded, input_ids=inputs["input_ids"][0]))
    return on_device(inputs, device), positions.unsqueeze(-2).to(device)


def _compare(decoder: Decoder, inputs: dict[str, Any], positions: torch.Tensor, most: int) -> dict[str, Any]:
    def now() -> float:
        synchronize(positions.device)
        return time.perf_counter()

    start, plain = now(), decoder.plain(inputs, most)
    middle, (tokens, rounds) = now(), decoder.speculative(inputs, positions, most)
    seconds = {"plain_seconds": middle - start, "speculative_seconds": now() - middle}
    return {"tokens": len(tokens), "rounds": rounds, "differing": int(tokens != plain), **seconds}


def _in_words(report: dict[str, Any]) -> str:
    rate = "none: every reply ended with its first token"
    if report["rounds"]:
        rate = "{tokens_per_round:.2f} of at most {block_size} ({tokens:,} tokens, {rounds:,} rounds)"
    same = "yes, in all {samples:,} rows" if report["identical"] else "no: {differing:,} of {samples:,} rows differ"
    lines = (
        f"tokens a round  {rate}",
        "speed-up        {speedup:.2f} ({plain_seconds:.1f} s plain, {speculative_seconds:.1f} s with the draft)",
        f"identical       {same}",
    )
    return "\n".join(lines).format(**report)
