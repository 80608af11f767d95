"""Finds the kinds of sample that a model and its processor take, and how the processor must be called for each."""

import inspect
import io
import wave
from collections.abc import Callable
from dataclasses import replace

import torch
from PIL import Image

from megamm.data.encoding.whole_sample import TEXT, Calling, ModelInputs, WholeSampleEncoder, media_readers
from megamm.data.sample import Media, Sample, Turn
from megamm.errors import BadSample
from megamm.models.own_forward.trial.narrow_copy import agree, describe

type Hidden = Callable[[ModelInputs], torch.Tensor]  # the head's input [1, n, H], by the model's own `forward`

_QUESTION = "what is near the old wall"
_START, _REST = "a red bird", "sits on the old wall near two green doors and a small dog runs near the tree"
_ALL_OUTPUTS = {"return_mm_token_type_ids": True}
_WITH_TIMES = {"return_metadata": True}
_FOR_TEXT = (Calling(), Calling(by_tokenizer=True))
_FOR_MEDIA = (
    Calling(),
    Calling(nested=True),
    Calling(options=_ALL_OUTPUTS),
    Calling(options=_WITH_TIMES),
    Calling(options=_ALL_OUTPUTS | _WITH_TIMES),
    Calling(options={"do_resize": True}),
)


def try_kinds(
    encoder: WholeSampleEncoder, hidden: Hidden, in_towers: Hidden
) -> tuple[dict[str, Calling | str], list[ModelInputs]]:
    """Returns how each kind is called or why it fails, and the inputs of one sample of each that works.

    `in_towers` gives the sum of what each module of the towers makes of the inputs.
    """
    callings, samples = dict[str, Calling | str](), []
    for kind in (TEXT, *media_readers(encoder.processor)):
        if kind == TEXT:
            candidates = list(_FOR_TEXT if media_readers(encoder.processor) else _FOR_TEXT[1:])
        else:
            candidates = [replace(one, several=several) for several in (True, False) for one in _FOR_MEDIA]
        for calling in candidates:
            encoder.callings = {kind: calling}
            try:
                samples.append(_try(encoder, hidden, in_towers, kind, 1 + calling.several))
            except Exception as error:  # A processor that is called wrongly, or its model, may fail in any way.
                if calling == replace(candidates[0], several=calling.several):
                    callings[kind] = _reason(error)
            else:
                callings[kind] = calling
                break
    if isinstance(callings.get("video"), str) and "videos" not in inspect.signature(encoder.processor).parameters:
        callings["video"] = "its processor has no argument for videos"
    return callings, samples


class _Unfit(Exception):
    """The model runs, but would not learn what it should."""


def _reason(error: Exception) -> str:
    if isinstance(error, BadSample):
        return f"a trial sample {str(error).rpartition('. ')[0] or error}"
    return str(error) if isinstance(error, _Unfit) else f"its `forward` fails on a trial sample ({describe(error)})"


def _try(encoder: WholeSampleEncoder, hidden: Hidden, in_towers: Hidden, kind: str, count: int) -> ModelInputs:
    def process(media: list[Media], rest: str) -> tuple[int, ModelInputs]:
        turns = Turn("user", (*media, _QUESTION)), Turn("assistant", (f"{_START} {rest}",))
        if not encoder.processor.chat_template:
            turns = (Turn("document", (f"{_START} {rest}",)),)  # type: ignore[assignment]
        sample, inputs = encoder.process(Sample(turns))
        return int(sample.supervised.nonzero()[0]) - 1 - len(sample), inputs

    media = [] if kind == TEXT else [_media(kind, number, blank=False) for number in range(count)]
    first, inputs = process(media, _REST)  # where the reply's first token is predicted, from the end
    wanted = hidden(inputs)
    if wanted.ndim != 3 or len(wanted) != 1 or wanted.shape[1] < inputs["input_ids"].shape[1]:
        raise _Unfit("its head does not get one row for each token")
    if media:
        _, blank = process([*media[:-1], _media(kind, count - 1, blank=True)], _REST)
        # A random tower that makes discrete tokens may make the same ones of all media.
        if torch.equal(hidden(blank), wanted) and torch.equal(in_towers(blank), in_towers(inputs)):
            raise _Unfit(f"its output does not depend on the {kind}, which its chat template may leave out")
    other_first, other = process(media, " ".join(reversed(_REST.split())))
    if not agree(hidden(other)[0, other_first], wanted[0, first]):
        raise _Unfit("it sees the end of a reply as it predicts the start, so it would learn to copy")
    return inputs


def _media(kind: str, number: int, blank: bool) -> Media:
    def noise(*shape: int) -> torch.Tensor:
        return torch.randint(1 if blank else 256, shape, dtype=torch.uint8)

    def picture(*size: int) -> Media:
        return Media("image", Image.fromarray(noise(6, 6, 3).numpy()).resize(size))  # type: ignore[arg-type]

    if kind == "image":
        return picture(*((96, 64), (64, 96))[number])
    if kind == "video":
        return Media("video", tuple(picture(64, 64) for _ in range(4)))
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(noise(2 * (12_800 + 6_400 * number)).numpy().tobytes())
    return Media("audio", file.getvalue())
