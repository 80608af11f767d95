"""Processes a run of a video's frames, so that several ranks can share a video whose plan has `slices`."""

from typing import Any

import torch
from transformers.image_utils import SizeDict
from transformers.video_processing_utils import BaseVideoProcessor

from megamm.families.family import MediaPlan, VideoCut


def _process_slices(processor: Any, arguments: dict[str, Any], header: Any, plan: MediaPlan, is_last: bool) -> Any:
    """Processes some of a video's frames at the whole video's size, which may depend on the number of its frames."""
    resizer, ((frames,),) = processor.video_processor, arguments["videos"]
    shape_only = torch.empty(len(header.frames_indices), *frames.shape[1:], dtype=frames.dtype, device="meta")
    only_resize = {"do_sample_frames": False, "do_rescale": False, "do_normalize": False}
    size = resizer([shape_only], video_metadata=[header], return_tensors="pt", **only_resize)["video_grid_thw"]
    if not torch.equal(size, plan.geometry["video_grid_thw"]):
        raise ValueError("it makes another size than the video's header gives")
    if resizer.do_resize:
        height, width = (size[0, 1:] * resizer.patch_size).tolist()
        frames = BaseVideoProcessor.resize(resizer, frames, SizeDict(height=height, width=width), resizer.resample)
    return processor(**{**arguments, "videos": [[frames]], "do_resize": False})


def _process_frames(processor: Any, arguments: dict[str, Any], header: Any, plan: MediaPlan, is_last: bool) -> Any:
    """Adds `frames`: their number, and whether the closing row follows them."""
    ((frames,),) = arguments["videos"]
    return {**processor(**arguments), "frames": torch.tensor([[len(frames)], [int(is_last)]])}


ON_A_GRID = VideoCut(_process_slices, lambda processor: processor.video_processor.temporal_patch_size)
WITH_CLOSING_ROW = VideoCut(_process_frames, closing_rows=1)
