"""Makes chosen steps of a run go wrong, the same in every layout and after every resume."""

import functools
import os

import torch

import pretrain_vlm

from megatron.training.callbacks import Callback
from megatron.training.global_vars import get_train_state


def loss_times(factors):
    """A loss_func that multiplies the loss of some steps, and so their gradients. `factors` are by step."""
    return functools.partial(_loss_times, factors)


def _loss_times(factors, batch, token_losses):
    factor = factors.get(get_train_state().iteration + 1, 1) if torch.is_grad_enabled() else 1
    return pretrain_vlm.loss_func(batch, token_losses * factor)


class Signal(Callback):
    """Sends this process a signal during a step, or with `after` once the step's decisions are taken."""

    def __init__(self, number, step, after=False):
        self._number, self._step, self._after = number, step, after

    def on_train_step_start(self, context):
        if not self._after and context.train_state.iteration + 1 == self._step:
            os.kill(os.getpid(), self._number)

    def on_train_step_end(self, context):
        if self._after and context.train_state.iteration + 1 == self._step:
            os.kill(os.getpid(), self._number)
