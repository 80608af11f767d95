"""Trains a DFlash draft for a frozen Hugging Face model with Megatron's `pretrain()`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

if __name__ == "__main__":  # --help and a mistake in the flags do not wait for the imports below.
    from megamm.flags.early import answer_for_training

    answer_for_training("draft")

import torch

from megamm.compat import megatron_import  # noqa: F401
from megamm.objectives.drafts.blocks import DraftBatch as Batch
from megamm.training.run import start_run
from pretrain_vlm import LossAndReport, dataset_provider, forward_step

from megatron.core.enums import ModelType
from megatron.training import pretrain
from megatron.training.callbacks import Callback

__all__ = ["Batch", "LossAndReport", "dataset_provider", "loss_func", "main"]


def loss_func(batch: Batch, slot_losses: torch.Tensor) -> LossAndReport:
    """This rank's share of sum(w * loss) / sum(w), over the slots that `batch.blocks.predicting` names.

    Megatron divides gradients by the step's supervised tokens, so the step's weights come scaled to add up to those.
    """
    loss = (slot_losses * batch.weights).sum()
    return loss, batch.num_tokens, {"lm loss": torch.stack([loss.detach(), batch.weights.sum()])}


_STOCK_LOSS = loss_func


def main(
    argv: Sequence[str] | None = None,
    *,
    dataset_provider: Callable[[Namespace], Sequence[Any]] = dataset_provider,
    loss_func: Callable[[Batch, torch.Tensor], LossAndReport] = loss_func,
    extra_args_provider: Callable[[ArgumentParser], Any] | None = None,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Call it once in a process. The arguments are those of `pretrain_vlm.main`."""
    with start_run(dataset_provider, extra_args_provider, argv, "draft", loss_func is not _STOCK_LOSS) as run:
        pretrain(
            run.megatron_config,
            run.data_iterators,
            ModelType.encoder_or_decoder,
            partial(forward_step, loss_func),
            model_provider=run.model_provider,  # of the target's stages, with the draft on the last
            callbacks=run.callbacks_with(callbacks),
            build_tokenizer=False,
            suppress_microbatch_rampup_handling=True,  # or it would exit wherever the batch size changes
        )


if __name__ == "__main__":
    main()
