"""A pretrain script of one's own: samples drawn on the fly, and a focal loss with its own flag.

python examples/pretrain_custom.py --hf-model HuggingFaceTB/SmolVLM-256M-Instruct --max-pixels 262144 \
    --seq-length 512 --train-iters 10 --lr 1e-5 --focal-gamma 2
"""

from argparse import ArgumentParser, Namespace
from typing import Any

import torch
from PIL import Image

import pretrain_vlm

from megatron.training import get_args

COLOURS = ("red", "green", "blue", "yellow", "black")


class ColouredSquares:
    """Anything with a length whose items are rows. Item i must be the same on every rank, every time."""

    def __init__(self, sizes: range) -> None:
        self.sizes = sizes

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> dict[str, Any]:
        size, colour = self.sizes[index], COLOURS[index % len(COLOURS)]
        return {
            "messages": [
                {"role": "user", "content": "<image>What colour is this?"},
                {"role": "assistant", "content": f"It is {colour}."},
            ],
            "images": [Image.new("RGB", (size, size), colour)],
        }


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--focal-gamma", type=float, default=2.0, help="0 gives plain cross-entropy.")


def dataset_provider(args: Namespace) -> tuple[ColouredSquares, ColouredSquares]:
    return ColouredSquares(range(40, 100)), ColouredSquares(range(100, 105))


def loss_func(batch: pretrain_vlm.Batch, token_losses: torch.Tensor) -> pretrain_vlm.LossAndReport:
    focal = (1 - torch.exp(-token_losses)) ** get_args().focal_gamma * token_losses
    loss, num_tokens, report = pretrain_vlm.loss_func(batch, focal)
    plain = pretrain_vlm.loss_func(batch, token_losses)[2]["lm loss"]
    return loss, num_tokens, {**report, "ce_loss": plain}


if __name__ == "__main__":
    pretrain_vlm.main(dataset_provider=dataset_provider, loss_func=loss_func, extra_args_provider=add_flags)
