"""Joins Whisper to SmolLM2 and teaches the projector to hear the digit in a phrase. Flags go to the training.

The program espeak-ng speaks the data. No held-out voice and no held-out phrase is among those that train.
"""

import itertools
import random
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from recipe import NAMES, run_recipe
from scipy.signal import resample_poly

OUT = Path("out/from_parts/speech")
TOWER = "--audio-model openai/whisper-tiny --audio-window 2 --merge 5"
RATE = 16_000
ROWS = {"train": 800, "held_out": 100}
VOICES = {"train": "m1 m2 m3 m4 m5 f1 f2 f3 adam linda", "held_out": "m6 m7 f4 f5 paul"}
WORDS = {"train": "room page line bus track floor take dial press row", "held_out": "gate seat step day"}


def speak(text: str, voice: str, chance: random.Random, file: Path) -> None:
    manner = ["-s", str(chance.randint(160, 200)), "-p", str(chance.randint(35, 65)), "-z"]  # speed, pitch, no pause
    subprocess.run(["espeak-ng", "-v", f"en-us+{voice}", *manner, "-w", file, text], check=True)
    with wave.open(str(file)) as spoken:
        samples = resample_poly(read_sound(file), RATE, spoken.getframerate())
    with wave.open(str(file), "wb") as resampled:  # to Whisper's rate, so that the scoring needs no audio library
        resampled.setparams((1, 2, RATE, 0, "NONE", ""))
        resampled.writeframes((samples.clip(-1, 1) * (2**15 - 1)).astype(np.int16).tobytes())


def read_sound(file: Path) -> np.ndarray:
    with wave.open(str(file)) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), np.int16).astype(np.float32) / 2**15


def write_phrases(split: str) -> list[tuple[Path, int]]:
    """Speaks phrases such as "room seven". No voice says one twice."""
    (OUT / "media").mkdir(parents=True, exist_ok=True)
    chance, rows = random.Random(0), []
    possible = list(itertools.product(VOICES[split].split(), WORDS[split].split(), range(10)))
    for voice, word, digit in chance.sample(possible, ROWS[split]):
        speak(f"{word} {NAMES[digit]}", voice, chance, file := OUT / f"media/{voice}-{word}-{digit}.wav")
        rows.append((file, digit))
    return rows


if __name__ == "__main__":
    if not shutil.which("espeak-ng"):
        sys.exit("error: this recipe needs the program espeak-ng. Install it, such as with `apt install espeak-ng`.")
    run_recipe(OUT, "audio", TOWER, write_phrases("train"), write_phrases("held_out"), read_sound)
