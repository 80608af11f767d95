"""Decides whether a layout can run a model, which layers each stage gets, and what to suggest if it cannot."""

import itertools
import math
from dataclasses import replace

from megamm.config import Config
from megamm.config.parallel import PipelineFlags
from megamm.config.refusals import FlagsDoNotFit
from megamm.errors import UserError
from megamm.families.skeleton import DecoderSizes
from megamm.flags.parsing import flags_named_in

from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout


def plan_stages(config: Config, sizes: DecoderSizes) -> tuple[Config, list[int]]:
    """Returns the configuration as this model needs it, and the decoder layers of each chunk of the pipeline."""
    # Experts stay whole, so each rank must route other tokens.
    if sizes.experts and sizes.splits_sequence and config.parallel.tp > 1:
        config = config.with_values(sequence_parallel=True)
    try:
        return config, place_layers(config, sizes)
    except UserError as error:
        nearest = "".join(f"\n  {flags}" for flags in _nearest_layouts(config, sizes))
        heading = f"\nThe nearest layouts that work on {config.world_size} rank(s):" if nearest else ""
        if nearest and (placing := sorted(config.given & PipelineFlags.FLAGS.keys())):
            heading = f"{heading[:-1]}, without {' and '.join(placing)}:"
        named = flags_named_in(str(error))
        sizes_named = itertools.takewhile(lambda name: name in config.parallel.FLAGS, named)
        raise FlagsDoNotFit(f"{error}{heading}{nearest}", (x for x in sizes_named if config.value_of(x) > 1)) from None


def layers_of_chunk(stages: list[int], chunk: int, depth: int) -> range:
    """Returns a chunk's layers in a model of `depth`. A reference model's are divided in the same proportions."""
    return range(*(sum(stages[:edge]) * depth // sum(stages) for edge in (chunk, chunk + 1)))


def layout_string(stages: list[int]) -> str:
    """Writes the stages as `--pipeline-model-parallel-layout` takes them."""
    return "E" + "|".join("t" * layers for layers in stages) + "L"


def without_stage_flags(config: Config) -> Config:
    return replace(config, pipeline=PipelineFlags())


def place_layers(config: Config, sizes: DecoderSizes) -> list[int]:
    """Returns the layers of each chunk, or refuses the layout. Unlike `plan_stages`, it seeks no remedy."""
    tp, pp, cp = config.parallel.tp, config.parallel.pp, config.parallel.cp
    if config.world_size % (tp * pp * cp):
        raise UserError(
            f"--tensor-model-parallel-size {tp} x --pipeline-model-parallel-size {pp} x --context-parallel-size "
            f"{cp} = {tp * pp * cp} does not divide the {config.world_size} rank(s). Start a multiple of that "
            "with torchrun, or change the sizes."
        )
    if tp > 1 and sizes.why_no_tp:
        raise UserError(f"--tensor-model-parallel-size {tp} cannot cut this model: {sizes.why_no_tp}.")
    if tp > sizes.heads:
        raise UserError(f"--tensor-model-parallel-size {tp} is more than the model's {sizes.heads} heads.")
    if config.sharding.fsdp and pp > 1:
        raise UserError("Megatron cannot combine --use-torch-fsdp2 with --pipeline-model-parallel-size.")
    _check_experts(config, sizes)
    dp, replicas = config.dp, config.sharding.replicas
    if dp * cp % replicas:
        raise UserError(
            f"--num-distributed-optimizer-instances {replicas} does not divide the {dp * cp} data- and "
            "context-parallel ranks."
        )
    at_once, packs = config.steps.micro_batch_size * dp, config.global_batch_size
    if config.steps.batch_size_schedule:
        packs = at_once * pp  # `check_batch_sizes` takes each of them in turn.
    if packs % at_once:
        raise UserError(
            f"--global-batch-size {packs} is not a multiple of --micro-batch-size {config.steps.micro_batch_size} x "
            f"{dp} data-parallel rank(s). Use {-(-packs // at_once) * at_once}."
        )
    stages = layers_per_chunk(config, sizes.layers, pp)
    if len(stages) > pp and packs // at_once % pp:
        raise UserError(
            f"an interleaved pipeline needs a multiple of {pp} micro-batches a step, not {packs // at_once}. "
            f"Use --global-batch-size {-(-packs // (at_once * pp)) * at_once * pp}."
        )
    if len(stages) > pp == 2 and not config.overlap.pipeline:
        raise UserError("Megatron cannot interleave 2 stages with --no-overlap-p2p-communication. Remove that flag.")
    return stages


def check_batch_sizes(config: Config, stages: list[int], packs_done: int) -> None:
    """Checks the sizes of a schedule that are still to come. Earlier ones may have run on fewer ranks."""
    sizes, pp = config.batch_sizes.still_to_come(packs_done), config.parallel.pp
    multiple = config.steps.micro_batch_size * config.dp * (pp if len(stages) > pp else 1)
    if unfit := [size for size in sizes if size % multiple]:
        raise UserError(
            f"--step-batch-size-schedule has steps of {unfit[0]} pack(s), and this layout takes a multiple of "
            f"{multiple}. Use {-(-unfit[0] // multiple) * multiple}."
        )
    if config.steps.samples and not config.batch_sizes.steps_between(0, config.steps.samples):
        raise UserError(f"--train-samples {config.steps.samples} is less than one step of {sizes[0]} packs. Raise it.")


def _check_experts(config: Config, sizes: DecoderSizes) -> None:
    ep, in_stage = config.parallel.ep, config.world_size // config.parallel.pp
    if ep > 1 and not sizes.experts:
        raise UserError(f"--expert-model-parallel-size {ep} needs a mixture of experts, and this model has none.")
    if sizes.experts % ep or in_stage % ep:
        raise UserError(
            f"--expert-model-parallel-size {ep} must divide the model's {sizes.experts} experts and the {in_stage} "
            "rank(s) of a pipeline stage."
        )
    if ep > 1 and in_stage // ep % (replicas := config.sharding.expert_replicas):
        flag = "--expert-num" if config.sharding.fsdp else "--num"
        raise UserError(
            f"under --expert-model-parallel-size {ep}, {in_stage // ep} rank(s) hold the same experts, and cannot keep "
            f"{replicas} copies of them. Set {flag}-distributed-optimizer-instances to a divisor of that number."
        )


def layers_per_chunk(config: Config, layers: int, pp: int) -> list[int]:
    used = [flag.name for flag, value in config.pipeline.settings() if value != flag.default]
    if used and pp == 1:
        raise UserError(f"{used[0]} needs --pipeline-model-parallel-size above 1.")
    if config.pipeline.layout is not None:
        if len(used) > 1:
            raise UserError(f"{' and '.join(used)} both place layers. Keep one.")
        return _from_layout(config.pipeline.layout, layers, pp)

    embedding, loss = int(config.pipeline.count_embedding), int(config.pipeline.count_loss)
    units, chunks = layers + embedding + loss, config.pipeline.chunks_a_rank or 1
    if per_chunk := config.pipeline.layers_a_chunk:
        if units % (pp * per_chunk) or config.pipeline.chunks_a_rank:
            raise UserError(
                f"--num-layers-per-virtual-pipeline-stage {per_chunk} does not cut {units} layers evenly over "
                f"{pp} stages. Give only --num-virtual-stages-per-pipeline-rank, which allows uneven chunks."
            )
        chunks = units // (pp * per_chunk)

    ends = {0: config.pipeline.first_layers, pp - 1: config.pipeline.last_layers}
    fixed = {rank: count for rank, count in ends.items() if count is not None}
    if fixed and (embedding or loss):
        raise UserError(f"{' and '.join(used)} both place layers. Keep one.")
    left, free = units - sum(fixed.values()), pp - len(fixed)
    if left < free * chunks or (left and not free):
        flags = " and ".join([f"--pipeline-model-parallel-size {pp}", *used])
        raise UserError(f"{flags} cannot place the model's {layers} layers with at least one in each stage.")
    shares = iter(_evenly(left, free))
    per_rank = [_evenly(fixed[rank] if rank in fixed else next(shares), chunks) for rank in range(pp)]
    stages = [per_rank[rank][chunk] for chunk in range(chunks) for rank in range(pp)]
    stages[0] -= embedding
    stages[-1] -= loss
    return stages


def _evenly(total: int, parts: int) -> list[int]:
    """Divides `total`. The smaller shares come first, because the first stage holds the most activations."""
    return [(total + part) // parts for part in range(parts)]


def _from_layout(text: str, layers: int, pp: int) -> list[int]:
    try:
        PipelineParallelLayerLayout(text, pp).validate_layer_layout(layers, mtp_num_layers=None)
    except (AssertionError, IndexError) as error:
        raise UserError(f"--pipeline-model-parallel-layout {text} is not valid: {error}.") from None
    return [stage.count(LayerType.decoder) for stage in PipelineParallelLayerLayout.parse_str_to_list(text)]


def _nearest_layouts(config: Config, sizes: DecoderSizes) -> list[str]:
    names = ["tp", "pp", "cp", "ep"] if config.parallel.ep > 1 else ["tp", "pp", "cp"]
    flags = [flag for flag in config.parallel.FLAGS.values() if flag.field in names]
    wanted, plain = [config.value_of(flag.name) for flag in flags], without_stage_flags(config)
    divisors = [size for size in range(1, config.world_size + 1) if config.world_size % size == 0]
    working = []
    for shape in itertools.product(divisors, repeat=len(names)):
        try:
            place_layers(plain.read({flag.dest: size for flag, size in zip(flags, shape, strict=True)}), sizes)
        except UserError:
            continue
        working.append((sum(abs(math.log(a / b)) for a, b in zip(shape, wanted, strict=True)), shape))
    nearest = [zip(flags, shape, strict=True) for _, shape in sorted(working)[:3]]
    return [" ".join(f"{flag.name} {size}" for flag, size in layout) for layout in nearest]
