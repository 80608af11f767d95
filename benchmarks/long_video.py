"""A rank's memory while one video of 128K tokens trains under context parallelism: `python -m benchmarks.long_video`.

The model is a Qwen3-VL with one decoder layer, one head and patches of 2 x 2 pixels. All of it trains, in fp32.
"""

import argparse
import contextlib
import ctypes
import functools
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import av
import numpy as np
import torch
import transformers as tf

import pretrain_vlm
from benchmarks import photo_set
from benchmarks.plan_accuracy import Watcher
from megamm.commands.check.local_ranks import run_ranks

from megatron.training.callbacks import Callback, CallbackContext

_SIDE, _PATCH, _FPS = 64, 2, 2
_TOKENS_A_PAIR = (_SIDE // _PATCH // 2) ** 2 + 14  # of frames, with its timestamp
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{% if part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class CountingContainer:
    """A PyAV container that adds an entry to `decoded` for each frame that its codec gives."""

    def __init__(self, container: Any, decoded: list[float]) -> None:
        self._container, self._decoded = container, decoded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._container, name)

    def decode(self, stream: Any) -> Iterator[Any]:
        for frame in self._container.decode(stream):
            self._decoded.append(frame.time)
            yield frame


@contextlib.contextmanager
def counting_frames() -> Iterator[list[float]]:
    """Yields a list that gets the time of each frame that this process decodes, whether or not it is used."""
    decoded, stock = list[float](), av.open

    @contextlib.contextmanager
    def opened(*args: Any, **options: Any) -> Iterator[CountingContainer]:
        with stock(*args, **options) as container:
            yield CountingContainer(container, decoded)

    with mock.patch.object(av, "open", opened):
        yield decoded


class Meter(Callback):
    """Writes rank<N>.json. It watches from before the video is decoded until the step's end."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._watching = folder, contextlib.ExitStack()

    def on_setup_start(self, context: CallbackContext) -> None:
        self._decoded = self._watching.enter_context(counting_frames())

    def on_train_start(self, context: CallbackContext) -> None:
        assert len(self._decoded) < 8, "the video was decoded before the watch began"
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._resident, self._watcher = _status("VmRSS"), self._watching.enter_context(Watcher())

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._watching.close()
        found = [self._watcher.peak, _status("VmHWM") - self._resident, len(self._decoded)]
        (self._folder / f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(found))


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def write_model(folder: Path, tokens: int) -> Path:
    ids = photo_set.write_processor(folder)
    processor = tf.AutoProcessor.from_pretrained(folder)
    size = {"shortest_edge": _SIDE**2, "longest_edge": tokens * _SIDE**2}
    processor.video_processor = tf.Qwen3VLVideoProcessor(patch_size=_PATCH, size=size, max_frames=tokens)
    processor.chat_template = _TEMPLATE
    processor.save_pretrained(folder)
    text = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128, "vocab_size": len(processor.tokenizer)}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": tokens}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
    tower |= {"patch_size": _PATCH, "num_position_embeddings": 16}
    config: Any = tf.Qwen3VLConfig(
        text_config={**text, "rope_parameters": rope}, vision_config={**tower, "deepstack_visual_indexes": [0]}
    )
    config.update(ids)
    config.save_pretrained(folder)
    return folder


def write_row(folder: Path, frames: int) -> Path:
    """Writes a video in H.264 with B-frames, of which every frame is taken, and a question about it."""
    picture = np.random.default_rng(0).integers(0, 256, (_SIDE, _SIDE, 3), dtype=np.uint8)
    with av.open(str(folder / "video.mp4"), "w") as file:
        stream: Any = file.add_stream("libx264", rate=_FPS, options={"g": "16", "bf": "3"})
        stream.codec_context.width = stream.codec_context.height = _SIDE
        for index in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, index, 1), format="rgb24")))
        file.mux(stream.encode())
    messages = [{"role": "user", "content": "<video>what moves"}, {"role": "assistant", "content": "all of it does"}]
    (folder / "train.jsonl").write_text(json.dumps({"messages": messages, "videos": ["video.mp4"]}) + "\n")
    return folder / "train.jsonl"


def measure(flags: list[str], ranks: int, folder: Path) -> tuple[list[int], dict[str, Any]]:
    """Returns the most tensor bytes, resident bytes and decoded frames of any rank, and the step's metrics."""
    folder.mkdir()
    flags = [*flags, "--metrics-file", str(folder / "metrics.jsonl"), "--megatron-log", str(folder / "megatron.log")]
    train = functools.partial(pretrain_vlm.main, flags, callbacks=[Meter(folder)])
    if set(run_ranks(train, ranks, folder, multiprocessing.get_context("fork"))) != {0}:
        raise SystemExit((folder / "rank0.log").read_text())
    found = np.array([json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)])
    return found.max(0).tolist(), json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2**17, help="The sample has at least this many.")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--cp-comm-type", default="p2p")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)  # The ranks are forked, and OpenMP's threads do not survive that.
    print("CP   tokens  tensors, MiB  resident growth, MiB  frames decoded      loss  gradient norm  seconds")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_model(folder / "model", 2 * args.tokens)
        data = write_row(folder, 2 * -(-args.tokens // _TOKENS_A_PAIR))
        for ranks in args.ranks:
            flags = f"--seq-length {args.tokens * 17 // 16} --train-epochs 1 --global-batch-size 1 --random-init "
            flags += f"--lr 1e-5 --num-workers 0 --context-parallel-size {ranks} --cp-comm-type {args.cp_comm_type}"
            inputs, started = ["--hf-model", str(model), "--train-data-path", str(data)], time.perf_counter()
            (tensors, resident, frames), step = measure([*inputs, *flags.split()], ranks, folder / f"cp{ranks}")
            memory = f"{tensors / 2**20:>14.1f}{resident / 2**20:>22.1f}{frames:>16}"
            results = f"{step['loss']:>10.6f}{step['grad_norm']:>15.6f}{time.perf_counter() - started:>9.0f}"
            print(f"{ranks:<2}{step['tokens']:>9,}{memory}{results}", flush=True)


if __name__ == "__main__":
    main()
