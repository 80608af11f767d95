"""The flags of `megamm assemble`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megamm.config.section import Section, flag
from megamm.errors import UserError
from megamm.flags.parsing import parse_command

_DESCRIPTION = "Joins a pretrained tower and a pretrained language model, with a fresh projector, into a stock model."


class AssembleFlags(Section):
    vision_model: str | None = flag("--vision-model NAME_OR_DIR", "The tower, or a model that holds it.")
    audio_model: str | None = flag("--audio-model NAME_OR_DIR", "Whisper, in place of --vision-model.")
    language_model: str = flag("--language-model NAME_OR_DIR", "A causal language model.", required=True)
    output: Path = flag("--output DIR", "The folder to write, for --hf-model.", required=True)
    native_resolution: bool = flag("--native-resolution", "A SigLIP tower of one size takes images of any size.")
    merge: int | None = flag("--merge N", "A token is N x N patches (default 2), or N frames of sound (default 4).")
    audio_window: int | None = flag("--audio-window SECONDS", "Sound is cut and padded to this. Default: Whisper's 30.")
    seed: int = flag("--seed N", "Of the projector.", default=1234)

    @property
    def tower_flag(self) -> str:
        return "--audio-model" if self.audio_model else "--vision-model"

    @property
    def tower(self) -> str:
        return self.value_of(self.tower_flag)

    def check(self) -> None:
        if self.vision_model and self.audio_model:
            raise UserError("no stock class joins these two towers. Give --vision-model or --audio-model, not both.")
        if not (self.vision_model or self.audio_model):
            raise UserError("a tower is needed. Give --vision-model or --audio-model.")
        if self.native_resolution and self.audio_model:
            raise UserError("--native-resolution is for --vision-model. Remove it.")
        if self.audio_window is not None and self.vision_model:
            raise UserError("--audio-window is for --audio-model. Remove it.")
        for name in ("--merge", "--audio-window"):
            if (value := self.value_of(name)) is not None and value < 1:
                raise UserError(f"{name} is {value}. It must be 1 or more.")


def parse_flags(argv: Sequence[str]) -> AssembleFlags:
    flags = parse_command(AssembleFlags(), argparse.ArgumentParser("megamm assemble", description=_DESCRIPTION), argv)
    flags.check()
    return flags
