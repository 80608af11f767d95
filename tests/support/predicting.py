"""Runs `megamm predict`."""

import functools

from megamm.commands.main import main
from tests.support.launch import launch, words
from tests.support.replies import MOST


def flags_for(model, data, output, *flags):
    usual = f"--num-workers 0 --eval-max-new-tokens {MOST} --eval-generate-rows 3"
    return words("predict --hf-model", model, "--data-path", data, "--output", output, usual, *flags)


def predict(*flags):
    """In this process, which only a command without model parallelism leaves as it was."""
    main(flags_for(*flags))


def predict_on_ranks(ranks, model, data, output, *flags):
    return launch(functools.partial(_on_a_rank, flags_for(model, data, output, *flags)), output.parent, ranks)


def _on_a_rank(flags, folder):
    main(flags)
