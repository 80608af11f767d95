"""Runs loaders without a model, on real ranks."""

import functools
import json
import os
import random
import re

import torch
import torch.distributed as dist

import pretrain_vlm
from megamm.data.encoding.encoder import Encoder
from megamm.data.loader.loader import Loader
from megamm.data.loader.skipped_rows import Policy
from megamm.data.loader.workers import Workers
from megamm.data.setup import DataSetup
from megamm.data.sources.paths import open_dataset
from megamm.data.stream.mixture import StepShape
from megamm.data.stream.packs import StreamOptions
from megamm.data.streaming import pieces
from megamm.hf.processor import load_processor
from megamm.hf.source import open_source
from megamm.parallel.layout import Axis, Layout
from tests.support.shards import listed

STEPS, SEQ_LENGTH = 12, 64


def long_documents():
    """For a case with "split" in its name. Every segment has numbers of its own."""
    return [{"text": " ".join(f"#{100 * row + n}#" for n in range(8 * row))} for row in range(2, 7)]


def read_steps(loader, tokenizer, steps, layout):
    """The numbers, written as #12#, in this rank's samples of each step."""
    loader.begin(layout, steps, loader.position)
    batches, taken = loader.micro_batches(torch.device("cpu")), []
    count = loader.shape.packs // layout.dp.size // loader.shape.packs_per_micro_batch
    for _ in range(steps):
        loader.start_step(rescale_weights=True)
        ids = torch.cat([next(batches).input_ids for _ in range(count)])
        taken.append([int(row) for row in re.findall(r"#(\d+)#", tokenizer.decode(ids))])
        loader.prepare_step()
    return taken


def read_in_changing_layouts(model, cases, folder, open_set=open_dataset):
    """Each case is read to a random step in one layout, and resumed in another. Writes what each step held."""
    source = open_source(str(model))
    encoder = Encoder(load_processor(source), source.family, source.skeleton)
    datasets = {name: open_set("", words) for name, words in cases.items()}
    setup = functools.partial(DataSetup, datasets, encoder, SEQ_LENGTH, "token", torch.float32)
    all_pools = [[Workers(setup(splits=splits), count) for count in (0, 2)] for splits in (False, True)]
    dist.init_process_group("gloo")
    rank, groups = dist.get_rank(), [dist.new_group(list(range(size))) for size in (1, 2, 3)]

    def read(name, workers, ranks, micro_batch, steps, state=None):
        taken = [[]] * steps
        if rank < ranks:
            shape, policy = StepShape(6, micro_batch, name.startswith("epochs")), Policy(True, True, 1)
            loader = Loader(name, workers, StreamOptions(SEQ_LENGTH), shape, groups[ranks - 1], policy)
            if state:
                loader.restore(state)
            taken = read_steps(loader, encoder.processor.tokenizer, steps, Layout(dp=Axis(rank, ranks)))
            state = json.dumps(loader.state())
        dist.all_gather_object(everyone := [None] * 3, (taken, state))
        steps = [sorted(row for held, _ in everyone for row in held[step]) for step in range(steps)]
        return steps, json.loads(everyone[0][1])

    results = {}
    for name in cases:
        pools = all_pools["split" in name]
        chance, results[name] = random.Random(name), [read(name, pools[0], 1, 1, STEPS)]
        for _ in range(3):
            at, layouts = chance.randrange(1, STEPS), [(1, 2), (2, 1), (2, 3), (3, 1), (3, 2)]
            before, state = read(name, chance.choice(pools), *chance.choice(layouts), at)
            after, state = read(name, chance.choice(pools), *chance.choice(layouts), STEPS - at, state)
            results[name].append((before + after, state))
    (folder / f"results{rank}.json").write_text(json.dumps(results))
    for _, workers in all_pools:
        workers.close()


def stream_in_changing_layouts(model, cases, folder):
    """Does the same under --streaming, with small windows and pieces, and a cache for each rank."""
    StreamOptions.window_rows, pieces._SMALL = 16, 0
    cache = folder / f"cache{os.environ['RANK']}"
    read_in_changing_layouts(model, cases, folder, lambda flag, words: listed(words, cache, shards=3, rows=36))


def main_counting_encodings(*args, **kwargs):
    """Trains, and prints a line whenever a row that is written as #12# is encoded or given positions."""
    encode, positions = Encoder.encode, Encoder.positions

    def say(what, encoder, encoded):
        for row in re.findall(r"#(\d+)#", encoder.processor.tokenizer.decode(encoded.input_ids)):
            print(f"{what} of row {row}", flush=True)

    def counted_encode(encoder, sample):
        say(encoder.role, encoder, encoded := encode(encoder, sample))
        return encoded

    def counted_positions(encoder, encoded):
        say("positions", encoder, encoded)
        return positions(encoder, encoded)

    Encoder.encode, Encoder.positions = counted_encode, counted_positions
    pretrain_vlm.main(*args, **kwargs)
