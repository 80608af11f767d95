"""Megatron's log says the same from the host's figures as from the device's."""

import functools
import re

import torch

import pretrain_vlm
from megamm.compat import step_waits
from tests.support.launch import train
from tests.support.parity import BASE


def loss_with_further_keys(batch, token_losses):
    loss, count, report = pretrain_vlm.loss_func(batch, token_losses)
    pair = torch.stack([token_losses.detach().square().sum(), count.float()])
    return loss, count, {**report, "mean square": pair, "single": token_losses.detach().sum()}


def main_without(patches, *args, **hooks):
    for name in patches:
        assert callable(getattr(step_waits, name))
        setattr(step_waits, name, lambda *args: None)
    pretrain_vlm.main(*args, **hooks)


def test_megatrons_log_is_that_of_its_unpatched_loop(tmp_path, tiny, data):
    flags = "--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--log-interval 2 --lr-decay-style linear"
    logs = []
    for patches in ((), ("log_from_host", "keep_constants_on_host")):
        main = functools.partial(main_without, patches)
        run = train(tmp_path, *flags, "--global-batch-size 2", main=main, loss_func=loss_with_further_keys).succeeded()
        log = (run.folder / "megatron.log").read_text()
        logs.append(re.findall(r"(iteration +\d+/.*) elapsed time per iteration \(ms\): [\d.]+ (.*)", log))
    assert logs[0] == logs[1]
    assert len(logs[0]) == 3
    for field in ("learning rate", "lm loss", "mean square", "single", "grad norm"):
        assert f"{field}: " in logs[0][1][1]
