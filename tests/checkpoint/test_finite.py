"""What is not finite is never saved, costs no checkpoint, and is not logged as if there were no loss."""

import math

import pytest
import torch
import torch.distributed as dist

import pretrain_vlm
from megamm.checkpoint.finite import is_finite
from megamm.checkpoint.megatron_checkpoint import find_checkpoint
from tests.support.launch import train
from tests.support.parity import BASE

from megatron.training.callbacks import Callback

WEIGHT = "language_model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_value_is_found_wherever_it_stands(dtype, value):
    assert is_finite(torch.full((1001,), torch.finfo(dtype).max).to(dtype)) and is_finite(torch.empty(0, dtype=dtype))
    for place in (0, 17, 500, 1000):
        tensor = torch.ones(1001)
        tensor[place] = value
        assert not is_finite(tensor.to(dtype))


class Spoils(Callback):
    """On the last rank, after step 2."""

    def __init__(self, moment=None):
        self.moment = moment

    def on_train_step_end(self, context):
        if context.train_state.iteration == 1 and dist.get_rank() == dist.get_world_size() - 1:
            weight = next(x for name, x in context.model[0].named_parameters() if name.endswith(WEIGHT))
            (optimizer,) = context.optimizer.chained_optimizers
            (optimizer.state[weight][self.moment] if self.moment else weight.data)[0, 0] = math.nan


def loss_failing_in_validation(batch, token_losses):
    return pretrain_vlm.loss_func(batch, token_losses if torch.is_grad_enabled() else token_losses * math.nan)


@pytest.mark.parametrize(
    ("ranks", "flags", "hooks", "phrases"),
    [
        (2, "--tensor-model-parallel-size 2", {"callbacks": [Spoils()]}, ["step 2 is not saved", "q_proj.weight is"]),
        (1, "--async-save", {"callbacks": [Spoils("exp_avg_sq")]}, ["optimizer.state.exp_avg_sq.", "q_proj.weight is"]),
        (1, "--eval-interval 2", {"callbacks": [Spoils()]}, ["valid_loss is nan after step 2", "q_proj.weight is"]),
        (1, "--eval-interval 2", {"loss_func": loss_failing_in_validation}, ["valid_loss is nan", "finite weights"]),
    ],
    ids=["a-weight-of-one-rank", "a-moment", "a-weight-in-validation", "only-the-validation-loss"],
)
def test_the_run_ends_and_keeps_its_last_sound_checkpoint(tmp_path, tiny, data, ranks, flags, hooks, phrases):
    saved, export = tmp_path / "saved", tmp_path / "export"
    inputs = "--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--train-iters 2", flags
    valid = ("--valid-data-path", data) if "--eval-interval" in flags else ()
    outputs = "--save", saved, "--save-interval 1 --keep-last-checkpoints 1 --export-hf", export
    run = train(tmp_path, *inputs, *valid, *outputs, ranks=ranks, **hooks).refused(*phrases)
    assert [path.name for path in saved.glob("iter_*")] == ["iter_0000001"]
    find_checkpoint(saved).verify()
    assert run.lines == run.steps and not (export / "config.json").exists()
