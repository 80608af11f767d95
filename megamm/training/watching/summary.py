"""The few lines that a run prints before its first step."""

from collections import Counter
from collections.abc import Collection

import torch

from megamm import __version__
from megamm.config import Config
from megamm.data.encoding.chat import ChatTemplate
from megamm.data.sources.dataset import Dataset, Source
from megamm.data.streaming.shard_list import StreamedSet, StreamedSource
from megamm.kernels.choice import active
from megamm.models.architecture import Architecture
from megamm.training.feed import Feed
from megamm.training.joining import most_tokens
from megamm.training.kernels.setup import describe_kernels
from megamm.training.setup.data import sets_to_read, skipped_file
from megamm.training.setup.recipe import Recipe
from megamm.training.setup.towers import on_all_stages
from megamm.training.watching import hardware


def summary(recipe: Recipe, device: torch.device, template: ChatTemplate, feed: Feed, log: str, joins: bool) -> str:
    config, source, architecture = recipe.config, recipe.start.source, recipe.objective.architecture
    sizes = ", then ".join(str(size) for _, size in config.batch_sizes.sizes)
    sets = sets_to_read(config, {name: loader.dataset for name, loader in feed.loaders.items()})
    steps = "only validation's" if config.data.skip_train else f"{feed.steps['train']:,}"
    resumed = recipe.start.resumed
    start = f"the weights of {resumed.folder}" if resumed and config.data.skip_train else recipe.start
    rows = {
        "model": f"{source.name} ({type(architecture.skeleton).__name__})",
        "rung": _describe_restated(architecture),  # The objective of a model's own `forward` replaces it.
        "start": f"{start}{recipe.start.dequantization}",
        "parts": _describe_parts(architecture, config.optimizer.freeze),
        "ranks": f"{config.world_size} x {hardware.device_name(device)}; {describe_layout(config, recipe.stages)}",
        "compute": describe_kernels(active(), config),
        "data": ", ".join(_extent(dataset, f"{name} ") for name, dataset in sets.items()),
        "steps": f"{steps}, of {sizes} pack(s) of up to {config.data.seq_length:,} tokens",
        "log": log,
    }
    if _trains_at_rate_zero(config, feed.steps["train"]):
        rows["steps"] += (
            "\nWARNING: the only step has the warm-up's rate of 0, so nothing is learnt."
            "\nLower --global-batch-size, train for longer, or leave out the warm-up."
        )
    if joins:
        rows["joined"] = f"packs, up to {most_tokens(config, device):,} tokens a micro-batch, as memory allows"
    if (train := feed.loaders["train"].dataset).weights and "train" in sets:
        shares = zip(train.sources, train.weights, strict=True)
        rows["mixture"] = ", ".join(f"{weight:.1%} {source.name} ({_extent(source)})" for source, weight in shares)
    if (stages := config.stages).number:
        steps = f"steps {stages.start + 1:,} to {stages.end or feed.steps['train']:,}"
        rows["stage"] = f"{stages.number} of {len(stages.starts)}, {steps}"
    if config.data.mock:
        rows["WARNING"] = f"THE DATA IS MOCK, so the model learns nothing of use ({train.sources[0].name})"
    rows |= recipe.objective.summary
    if towers := describe_towers(config, architecture):
        rows["towers"] = towers
    if listing := skipped_file(config):
        rows["skipped"] = f"rows are listed in {listing}"
    if source.family.inferred or source.plan.inferred:
        rows["inferred"] = "megamm has no description of this model. Prove its guess with `megamm check` first"
    if not template.end_token and architecture.learns_to_generate:
        rows["notice"] = "the chat template ends replies with no token, so the model will not learn to stop"
    lines = (f"  {label:<8} {text}".replace("\n", "\n" + " " * 11) for label, text in rows.items())
    return "\n".join([f"megamm {__version__}", *lines])


def _trains_at_rate_zero(config: Config, steps: int) -> bool:
    starts_at_zero = config.optimizer.warms_up and not config.optimizer.warmup_init
    return steps == 1 and starts_at_zero and not config.data.skip_train


def _extent(data: Dataset | Source, of: str = "") -> str:
    if isinstance(data, StreamedSet | StreamedSource):
        return f"{len(data.shards):,} streamed {of}shards"
    return f"{len(data):,} {of}rows"


def _describe_restated(architecture: Architecture) -> str:
    kinds = ", ".join(["text", *architecture.family.modalities])
    return f"restated by megamm, on {kinds}; takes packs, DP, FSDP, TP, PP, CP{', EP' if architecture.mixtures else ''}"


def _describe_parts(architecture: Architecture, frozen: Collection[str]) -> str:
    counts, trained = Counter[str](), Counter[str]()
    for name, parameter in architecture.skeleton.named_parameters():
        part = "LoRA" if architecture.lora and name in architecture.lora.factors else architecture.part_of(name)
        counts[part] += parameter.numel()
        if architecture.trains(name, frozen):
            trained[part] += parameter.numel()
    texts = {part: f"{part} {count / 1e6:,.1f}M" for part, count in counts.items()}
    for part in counts - trained:
        texts[part] += " (partly frozen)" if trained[part] else " (frozen)"
    return ", ".join(texts.values())


def describe_layout(config: Config, stages: list[int]) -> str:
    parallel, sharding = config.parallel, config.sharding
    tp, pp, cp, dp = f"TP {parallel.tp}", f"PP {parallel.pp}", f"CP {parallel.cp}", f"DP {config.dp}"
    if parallel.sequence_parallel and parallel.tp > 1:
        tp += " (sequence parallel)"
    if parallel.pp > 1:
        pp += f" (layers {'+'.join(map(str, stages))})"
    if parallel.cp > 1:
        cp += f" ({parallel.cp_comm_type})"
    if sharding.fsdp or sharding.distributed_optimizer:
        dp += " (FSDP)" if sharding.fsdp else " (distributed optimizer)"
    text = f"{tp}, {pp}, {cp}, {dp}"
    return f"{text}, EP {parallel.ep}" if parallel.ep > 1 else text


def describe_towers(config: Config, architecture: Architecture) -> str:
    """Says how the towers run, or nothing where there is no pipeline and they run as by default."""
    towers, all_stages = config.towers, on_all_stages(config, architecture)
    batch = (towers.batch or 1) if all_stages else (towers.micro_batches or "step")
    has_choice = config.parallel.pp > 1 and architecture.family.components
    parts = {
        f"on all stages, which each keep up to {towers.memory_bytes // 2**20:,} MiB for them": all_stages,
        "on the first stage": has_choice and not all_stages,
        "balanced over the data-parallel ranks": towers.are_balanced,
        "a whole step at once" if batch == "step" else f"{batch} micro-batches at once": batch != 1,
        f"cached in up to {towers.cache_gib or 0:g} GiB a rank": towers.cache_gib,
    }
    return ", ".join(part for part, holds in parts.items() if holds)
