"""Says from a media item's header what the processor will make of it, and turns the item into a tower's inputs."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from megamm.data.media.audio import sound_track
from megamm.data.media.kinds import READERS
from megamm.data.media.reduction import reduction_for
from megamm.data.media.video import part_of
from megamm.data.sample import Media, Sample
from megamm.errors import BadSample
from megamm.families.family import Family, MediaPlan, Modality
from megamm.families.host_geometry import Tensors, made_ahead, names_on_host
from megamm.families.patches import StillPatches, can_cut, cut_patches, joined_patches

type Decoded = Mapping[str, torch.Tensor | StillPatches]
# What an item's placeholder expands to, and the tracks that fill that.
type Expansion = tuple[str, list[tuple[Media, MediaPlan]]]


class MediaEncoder:
    def __init__(self, processor: Any, family: Family, backbone: Any) -> None:
        """`backbone` is the skeleton's."""
        self.processor, self.family, self._backbone = processor, family, backbone
        self._image_plans = functools.lru_cache(4096)(  # An image is planned twice, and many have the same size.
            lambda plan, header: plan(processor, self._backbone.config, header)
        )
        self._planned_ids = functools.lru_cache(1024)(  # Many items expand to the same text.
            lambda text: processor.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        )

    def tracks(self, sample: Sample) -> list[Media]:
        """Returns the media of the encoded sample, found without encoding it."""
        return [track for tracks in self.with_tracks(sample)[1] for track in tracks]

    def with_tracks(self, sample: Sample) -> tuple[Sample, list[list[Media]]]:
        """Finds each item's tracks. Where videos are heard, a sound right after one is its track, and no item."""
        counts = Counter(item.kind for item in sample.media)
        turns, tracks = [], list[list[Media]]()
        for turn in sample.turns:
            parts, takes_sound = [], False
            for part in turn.parts:
                if not isinstance(part, Media):
                    takes_sound = takes_sound and not part.strip()
                elif takes_sound and part.kind == "audio":
                    video = tracks[-1][0]
                    tracks[-1].append(part if part.is_clip else replace(part, start=video.start, end=video.end))
                    takes_sound = False
                    continue
                else:
                    differs = self.family.modalities[part.kind].among_others and counts[part.kind] > 1
                    tracks.append([replace(part, alone=False) if differs else part])
                    takes_sound = self._is_heard(part)
                parts.append(part)
            turns.append(replace(turn, parts=tuple(parts)))
        for item in tracks:
            if len(item) == 1 and self._is_heard(item[0]) and (sound := sound_track(item[0])):
                item.append(sound)
        return replace(sample, turns=tuple(turns)), tracks

    def expansion(self, media: Sequence[Media]) -> Expansion:
        """`media` are the tracks of one item."""
        tracks = [(track, self.plan(track)[1]) for track in media]
        (_, plan), interleave = tracks[0], self.family.modalities[media[0].kind].interleave
        return interleave(self.processor, plan, tracks[1][1]) if interleave and tracks[1:] else plan.text, tracks

    def resized(self, image: Media) -> tuple[int, int]:
        """Returns the width and the height that the processor gives the image."""
        _, rows, columns = self.plan(image)[1].geometry["image_grid_thw"][0].tolist()
        patch = self.processor.image_processor.patch_size
        return columns * patch, rows * patch

    def plan(self, media: Media) -> tuple[Any, MediaPlan]:
        """Returns the media's header, and what the processor will make of it."""
        with _rejecting(media):
            header = READERS[media.kind].header(self.processor, media)
            if media.kind == "image":
                return header, self._image_plans(self._modality(media).plan, header)
            return header, self._modality(media).plan(self.processor, self._backbone.config, header)

    def tower_inputs(self, media: Media, dtype: torch.dtype | None = None) -> Tensors:
        """Decodes the media and runs the processor, which must do what `plan` said."""
        inputs = self.decoded(media, dtype)
        return {name: joined_patches([x]) if isinstance(x, StillPatches) else x for name, x in inputs.items()}

    def decoded(self, media: Media, dtype: torch.dtype | None, planned: Any = None, reduces: bool = False) -> Decoded:
        """Returns `tower_inputs` in the form in which a worker sends them.

        `planned` is the result of `plan`, and `reduces` is --reduced-decoding.
        """
        header, plan = planned or self.plan(media)
        reduction = self._reduction(media, header, plan) if reduces else 1
        content = READERS[media.kind].content(media, header, reduction)
        if media.kind == "image" and self._cuts_patches:
            (image,), grid = content["images"], plan.geometry["image_grid_thw"]
            if image.size in (header, (header.width // reduction, header.height // reduction)):
                with _rejecting(media):
                    patches = cut_patches(self.processor.image_processor, image, grid, dtype)
                return {"pixel_values": patches, "image_grid_thw": grid}
        return self._processed(media, content, header, plan, dtype)

    def part_inputs(
        self, video: Media, slices: range, dtype: torch.dtype | None, planned: Any, reduces: bool = False
    ) -> Tensors:
        """Returns `tower_inputs` for those slices of a video, and decodes only their frames."""
        (header, plan), modality = planned, self._modality(video)
        depth = modality.cut.frames_a_slice(self.processor)
        part = part_of(header, slices.start * depth, slices.stop * depth)
        content = READERS[video.kind].content(video, part, self._reduction(video, header, plan) if reduces else 1)
        with _rejecting(video):
            arguments = self._arguments(video, content, header)
            output = modality.cut.process(self.processor, arguments, header, plan, slices.stop == plan.slices)
        return _taken(modality, output, dtype)

    def placed_inputs(self, inputs: Tensors, ahead: bool) -> tuple[Tensors, Tensors]:
        """Splits a tower's inputs between device and host. With `ahead`, it adds what follows from their sizes."""
        names = names_on_host(self._backbone, self.family.inferred)
        if names and ahead:
            inputs = inputs | made_ahead(self._backbone, inputs)
        return {k: x for k, x in inputs.items() if k not in names}, {k: x for k, x in inputs.items() if k in names}

    def _is_heard(self, media: Media) -> bool:
        return bool(self.family.modalities[media.kind].interleave and self.processor.video_processor.use_audio_in_video)

    def _modality(self, media: Media) -> Modality:
        modality = self.family.modalities[media.kind]
        return modality if media.alone else modality.among_others or modality

    def _arguments(self, media: Media, content: dict[str, Any], header: Any) -> dict[str, Any]:
        content = content | self._modality(media).options(self.processor, header)
        text = self.family.modalities[media.kind].placeholder(self.processor)
        return {"text": text, **content, "add_special_tokens": False, "return_tensors": "pt"}

    def _processed(
        self, media: Media, content: dict[str, Any], header: Any, plan: MediaPlan, dtype: torch.dtype | None
    ) -> Tensors:
        modality = self._modality(media)
        with _rejecting(media):
            output = modality.process(self.processor, self._arguments(media, content, header))
        if output["input_ids"][0].tolist() != self._planned_ids(plan.text) or not all(
            torch.equal(torch.as_tensor(output[name]), value) for name, value in plan.geometry.items() if name in output
        ):
            raise BadSample(f"{media} is processed to another size than its header gives. Save it again, or cut it.")
        return _taken(modality, {**plan.geometry, **output}, dtype)  # Only some processors make all that it takes.

    @functools.cached_property
    def _cuts_patches(self) -> bool:
        """Says whether `cut_patches` gives every bit that this processor gives, with its settings, on a trial image."""
        resizer, inputs = self.processor.image_processor, self.family.modalities["image"].inputs
        if inputs != ("pixel_values", "image_grid_thw") or self.family.inferred or not can_cut(resizer):
            return False
        noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(131, 203, 3), dtype=np.uint8))
        try:
            header, plan = self.plan(media := Media("image", noise))
            stock = self._processed(media, {"images": [noise]}, header, plan, None)["pixel_values"]
        except BadSample:  # The message should name an image of the user's.
            return False
        ours = joined_patches([cut_patches(resizer, noise, plan.geometry["image_grid_thw"], None)])
        return ours.dtype == stock.dtype and torch.equal(ours, stock)

    def _reduction(self, media: Media, header: Any, plan: MediaPlan) -> int:
        # An inferred plan may not count patches, and a model that is told an image's size must be told the true one.
        if media.kind == "audio" or self.family.inferred or "image_sizes" in self._modality(media).inputs:
            return 1
        config = self._backbone.config
        patch_size = int(np.max(config.vision_config.patch_size))  # Some configs give it for each side.
        plan_of = functools.partial(self._modality(media).plan, self.processor, config)
        return reduction_for(header, plan, patch_size, plan_of)


def _taken(modality: Modality, made: Mapping[str, torch.Tensor], dtype: torch.dtype | None) -> Tensors:
    """Returns what the tower takes of all that was `made`."""
    inputs = {name: made[name] for name in modality.inputs if name in made}
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


@contextlib.contextmanager
def _rejecting(media: Media) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        raise BadSample(f"{media} is rejected by the processor ({error}). Remove the row.") from None
