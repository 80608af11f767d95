"""Packs that stand in for data: samples of equal length, whose media differs in size."""

import functools
import itertools
from typing import Any

import numpy as np
import torch

from megamm.commands.plan.flags import PlanFlags
from megamm.commands.plan.packs.micro_batch import SHORTEST_SAMPLE, MicroBatch
from megamm.commands.plan.packs.pack import MediaItem, Pack, Steps, joined, steps_to_time
from megamm.commands.plan.towers import audio_rows_per_token, patches_per_token
from megamm.config import Config
from megamm.data.batch import Work
from megamm.errors import UserError
from megamm.families.grid import grid_plan
from megamm.objectives.objective import Objective

_SAMPLES_A_PACK = 4


def average_micro_batch(config: Config, objective: Objective) -> MicroBatch:
    flags, family, group = config.of(PlanFlags), objective.architecture.family, len(objective.sequences)
    samples = group * (flags.samples_per_pack or (_SAMPLES_A_PACK if config.data.packing else 1))
    if (length := config.data.seq_length // samples) < SHORTEST_SAMPLE:
        raise UserError(
            f"--seq-length {config.data.seq_length} is too short for {samples} sample(s). Raise it, or lower "
            "--samples-per-pack."
        )
    if flags.video_frames and "video" not in family.modalities:
        raise UserError("--video-frames needs a model whose family takes video. Remove it.")
    media = min(int(flags.media_share * length), length - SHORTEST_SAMPLE) if family.takes_media else 0
    if flags.video_frames and media < _slices(flags, _vision_config(objective.architecture.config)):
        raise UserError(
            f"--video-frames {flags.video_frames} is too many for a sample's {media:,} media tokens. Lower it, or "
            "raise --seq-length or --media-share."
        )
    return MicroBatch(samples * config.steps.micro_batch_size, length, media, group)


def made_up_steps(config: Config, objective: Objective, average: MicroBatch, why: str) -> Steps:
    """`why` says why no data is read."""
    flags, model = config.of(PlanFlags), objective.architecture.config
    slices, length = _slices(flags, _vision_config(model)), average.length
    only_hears = objective.architecture.family.only_hears
    of_objective = Work()
    for part in objective.parts:
        of_objective = part.work(average.row(), of_objective)

    @functools.cache
    def row(tokens: int) -> Pack:
        in_tower = _sound_work(model, tokens) if only_hears else _tower_work(model, tokens, slices)
        item = MediaItem(in_tower, slices, config.data.seq_length)
        work = item.work._replace(
            samples=1,
            tokens=average.group * length,
            supervised_tokens=average.group * (length - 1 - tokens),
            attended=average.group * length * (length + 1) // 2,
            slots=of_objective.slots,
            slots_attended=of_objective.slots_attended,
        )
        return Pack(work, (item,) if tokens else ())

    # The sizes are spaced evenly around the average, so that their mean does not depend on the draw.
    reach = flags.media_spread * max(0, min(average.media - slices, length - SHORTEST_SAMPLE - average.media))
    rows_a_pack, packs_a_step = average.rows // config.steps.micro_batch_size, config.global_batch_size
    count = steps_to_time(packs_a_step) * packs_a_step * rows_a_pack
    sizes = np.linspace(average.media - reach, average.media + reach, count).round().astype(int)
    drawn = np.random.default_rng(0).permutation(sizes).tolist()
    packs = [joined(rows) for rows in itertools.batched(map(row, drawn), rows_a_pack)]

    origin = f"made up, as {why}: {average.group * rows_a_pack} sample(s) a pack"
    if average.media:
        kind = f"a video of {flags.video_frames:,} frames and" if flags.video_frames else "an image of"
        kind = "a sound of" if only_hears else kind
        tokens = f"{sizes[0]:,} to {sizes[-1]:,}" if sizes[0] < sizes[-1] else f"{average.media:,}"
        origin += f", each with {kind} {tokens} tokens"
    timed = [list(step) for step in itertools.batched(packs, packs_a_step)]
    return Steps(timed, packs, origin, is_made_up=True, longest=length)


def _vision_config(model: Any) -> Any:
    return getattr(getattr(model, "thinker_config", model), "vision_config", None)


def _slices(flags: PlanFlags, vision: Any) -> int:
    return -(-(flags.video_frames or 1) // getattr(vision, "temporal_patch_size", 1))


def _sound_work(model: Any, tokens: int) -> Work:
    """The tower takes whole windows, and attends within each."""
    window = getattr(getattr(model, "audio_config", None), "max_source_positions", 1)
    rows = -(-tokens * audio_rows_per_token(model) // window) * window
    return Work(media_tokens=tokens, audio_tokens=tokens, audio_rows=rows, audio_attended=rows * window)


def _tower_work(model: Any, tokens: int, slices: int) -> Work:
    """A tower attends within a slice of time on a grid, and otherwise within a tile, if its config has their size."""
    vision, patches = _vision_config(model), tokens * patches_per_token(model)
    if hasattr(vision, "spatial_merge_size"):
        grid = torch.tensor([[slices, 1, round(patches / slices)]])
        attended = grid_plan("", getattr(model, "thinker_config", model), {"grid": grid}).attended
        return Work(media_tokens=tokens, patches=patches, patches_attended=attended)
    keys, edge, patch = patches / slices, getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    if isinstance(edge, int) and isinstance(patch, int):
        keys = min(keys, (edge // patch) ** 2)
    return Work(media_tokens=tokens, patches=patches, patches_attended=patches * keys)
