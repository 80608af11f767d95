"""Runs real ranks through the real `pretrain()`. They fork from a server that has done the imports once."""

import functools
import json
import multiprocessing
import os
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

import pretrain_draft
import pretrain_vlm
from megamm.commands.check.local_ranks import run_ranks
from megamm.commands.check.recorder import GradientRecorder
from megamm.commands.main import main as megamm_main
from megamm.training import joining
from tests.support.living_ranks import LivingRanks

CONTEXT = _FORK_SERVER = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])
_LIVING_RANKS = LivingRanks(_FORK_SERVER)


@dataclass
class Outcome:
    folder: Path
    codes: list

    @property
    def outputs(self):
        return [(self.folder / f"rank{rank}.log").read_text() for rank in range(len(self.codes))]

    @property
    def lines(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def steps(self):
        return [line for line in self.lines if "loss" in line]

    def gradients(self, step):
        return load_file(self.folder / f"gradients{step}.safetensors")

    def succeeded(self):
        assert set(self.codes) == {0}, "\n".join([f"exit codes {self.codes}", *self.outputs])
        return self

    def refused(self, *phrases):
        """Every rank ended by itself, with a message that holds the phrases and no traceback."""
        assert set(self.codes) == {1}, "\n".join([f"exit codes {self.codes}", *self.outputs])
        for output in self.outputs:
            assert "Traceback" not in output, output
            for phrase in phrases:
                assert str(phrase) in output, output
        return self


def words(*flags):
    return [word for flag in flags for word in (shlex.split(flag) if isinstance(flag, str) else [str(flag)])]


def launch(target, parent, ranks=1, timeout=300):
    """`target(folder)` runs on each rank; `folder` is new, and holds the ranks' output."""
    return _launch_in(CONTEXT, target, parent, ranks, timeout)


def train(
    parent, *flags, ranks=1, record=(), callbacks=(), timeout=300, main=pretrain_vlm.main, reuse=False, join=0, **hooks
):
    """With `reuse`, the ranks may be processes that have trained before and will again, which costs less.

    That is for a run that should succeed, patches nothing and measures no memory, and not for one that resumes another.
    Another `main` than the two scripts', or another CONTEXT, gets new processes all the same.

    `join` is the tokens up to which packs are joined, or None for a run's own limit. Under that, a test's short packs
    would all be one micro-batch, and nothing would test that gradients add up.
    """
    is_plain = main in (pretrain_vlm.main, pretrain_draft.main) and CONTEXT is _FORK_SERVER
    target = functools.partial(_train, main, words(*flags), record, callbacks, hooks, join)
    return _launch_in(_LIVING_RANKS.for_one_run() if reuse and is_plain else CONTEXT, target, parent, ranks, timeout)


def command(parent, *flags):
    return launch(functools.partial(_command, words(*flags)), parent)


def loss_naming_media(batch, token_losses):
    os.write(1, f"has media: {any(len(media.placeholders) for media in batch.media)}\n".encode())
    return pretrain_vlm.loss_func(batch, token_losses)


def _launch_in(context, target, parent, ranks, timeout):
    folder = Path(tempfile.mkdtemp(dir=parent, prefix="run-"))
    return Outcome(folder, run_ranks(functools.partial(target, folder), ranks, folder, context, timeout))


def _train(main, flags, record, callbacks, hooks, join, folder):
    if join is not None:
        joining.MOST_TOKENS.update(cpu=join, cuda=join)
    outputs = words("--metrics-file", folder / "metrics.jsonl", "--megatron-log", folder / "megatron.log")
    main([*outputs, *flags], callbacks=[GradientRecorder(folder, record), *callbacks], **hooks)


def _command(flags, folder):
    megamm_main(flags)
