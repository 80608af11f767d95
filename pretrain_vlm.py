"""Trains a stock Hugging Face model with Megatron's `pretrain()`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

if __name__ == "__main__":  # --help and a mistake in the flags do not wait for the imports below.
    from megamm.flags.early import answer_for_training

    answer_for_training()

import torch

from megamm.config.data import DataFlags
from megamm.data.batch import Batch
from megamm.training.reporting import total_loss
from megamm.training.run import start_run
from megamm.training.setup.datasets import datasets_from_flags

from megatron.core.enums import ModelType
from megatron.training import pretrain
from megatron.training.callbacks import Callback

__all__ = ["Batch", "LossAndReport", "dataset_provider", "loss_func", "main"]

LossAndReport = tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]
LossFunc = Callable[[Batch, torch.Tensor], LossAndReport]


def dataset_provider(args: Namespace) -> Sequence[Any]:
    """The training, validation and test sets that the data flags name."""
    return datasets_from_flags(DataFlags().read(vars(args)))


def loss_func(batch: Batch, token_losses: torch.Tensor) -> LossAndReport:
    """This rank's share of the loss. Megatron sums shares and counts over micro-batches, DP and CP, and divides.

    Each token is on one data- and context-parallel rank only, so it counts once.
    """
    loss = (token_losses * batch.weights).sum()
    return loss, batch.num_tokens, {"lm loss": torch.stack([loss.detach(), batch.weights.sum()])}


_STOCK_LOSS = loss_func


def forward_step(loss_func: Callable[..., LossAndReport], data_iterator: Iterator[Batch], model: Any) -> Any:
    batch = next(data_iterator)
    return model(batch), partial(total_loss, loss_func, batch)


def main(
    argv: Sequence[str] | None = None,
    *,
    dataset_provider: Callable[[Namespace], Sequence[Any]] = dataset_provider,
    loss_func: LossFunc = loss_func,
    extra_args_provider: Callable[[ArgumentParser], Any] | None = None,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Call it once in a process. docs/extending.md describes the arguments."""
    with start_run(dataset_provider, extra_args_provider, argv, has_own_loss=loss_func is not _STOCK_LOSS) as run:
        pretrain(
            run.megatron_config,
            run.data_iterators,
            ModelType.encoder_or_decoder,
            partial(forward_step, loss_func),
            model_provider=run.model_provider,
            callbacks=run.callbacks_with(callbacks),
            build_tokenizer=False,
            suppress_microbatch_rampup_handling=True,  # or it would exit wherever the batch size changes
        )


if __name__ == "__main__":
    main()
