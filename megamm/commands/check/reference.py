"""The plain Hugging Face side of the comparison: the objective's plain loss, with torch's AdamW or a plain Muon."""

import itertools
import json
import wave
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from megamm.config import Config
from megamm.config.optimizers import MuonFlags
from megamm.data.sources.paths import open_dataset
from megamm.objectives.plain.model import Conversation, Messages
from megamm.objectives.plain.run import PlainRun, Row
from megamm.training.optimizers.muon.matrices import Matrix, muon_matrices
from megamm.training.optimizers.muon.newton_schulz import orthogonalise, update_scale

# At Adam's usual epsilon of 1e-8, rounding noise in a near-zero gradient becomes a full-size update.
LR, EPSILON = 1e-3, 1e-5
WrittenRow = tuple[dict[str, Any], list[Conversation]]
Step = tuple[float, dict[str, torch.Tensor]]  # its loss and gradients


def write_rows(path: Path, conversations: Sequence[Messages], run: PlainRun) -> list[WrittenRow]:
    rows, written = [run.row(number, messages) for number, messages in enumerate(conversations)], []
    path.write_text("".join(json.dumps(fields) + "\n" for fields, _ in rows))
    dataset = open_dataset("the generated data", [str(path)], None)
    for number, (fields, sequences) in enumerate(rows):
        read = zip(sequences, run.model.encoder.read(dataset, number), strict=True)
        written.append((fields, [Conversation(decoded(messages, path.parent), sample) for messages, sample in read]))
    return written


def decoded(messages: Messages, folder: Path) -> Messages:
    def load(part: dict[str, Any]) -> dict[str, Any]:
        if "image" in part:
            return part | {"image": Image.open(folder / part["image"]).convert("RGB")}
        if "audio" in part:
            with wave.open(str(folder / part["audio"])) as file:
                return part | {"audio": np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)}
        return part

    return [message | {"content": list(map(load, message["content"]))} for message in messages]


def plain_steps(
    run: PlainRun, rows: Sequence[WrittenRow], rows_per_step: Sequence[int], config: Config, head: str
) -> Iterator[Step]:
    trained = _trained(run)
    matrices = muon_matrices(run.model.hf, head, config.muon.skips_routers) if config.optimizer.name == "muon" else {}
    momenta = {name: torch.zeros_like(parameter) for name, parameter in trained.items() if name in matrices}
    others = [parameter for name, parameter in trained.items() if name not in momenta]
    adam = torch.optim.AdamW([{"params": others}], lr=LR, eps=EPSILON, weight_decay=0)
    for step_rows in _rows_of_steps(rows, rows_per_step):
        yield _plain_step(run, step_rows)
        adam.step()
        for name, momentum in momenta.items():
            _muon_step(trained[name], momentum, matrices[name], config.muon)


@torch.no_grad()
def _muon_step(parameter: Any, momentum: torch.Tensor, matrices: list[Matrix], flags: MuonFlags) -> None:
    momentum.lerp_(parameter.grad, 1 - flags.momentum)
    direction = parameter.grad.lerp(momentum, flags.momentum) if flags.nesterov else momentum
    for matrix in matrices:
        (update,) = orthogonalise(matrix.of(direction)[None], flags, bf16=False)
        matrix.of(parameter).sub_(update, alpha=LR * update_scale(matrix, flags))


def nudged_step(run: PlainRun, rows: Sequence[WrittenRow], rows_per_step: Sequence[int]) -> Step:
    """Returns the last of those steps once more, with each weight moved by about a rounding error."""
    before = [(parameter, parameter.data, parameter.grad) for parameter in _trained(run).values()]
    for parameter, values, _ in before:
        parameter.data = values * (1 + torch.finfo(values.dtype).eps * torch.randn_like(values))
    step = _plain_step(run, _rows_of_steps(rows, rows_per_step)[-1])
    for parameter, values, gradient in before:
        parameter.data, parameter.grad = values, gradient
    return step


def _trained(run: PlainRun) -> dict[str, Any]:
    return {name: parameter for name, parameter in run.model.hf.named_parameters() if parameter.requires_grad}


def _rows_of_steps(rows: Sequence[WrittenRow], rows_per_step: Sequence[int]) -> list[list[WrittenRow]]:
    stream = itertools.cycle(rows)
    return [list(itertools.islice(stream, count)) for count in rows_per_step]


def _plain_step(run: PlainRun, rows: Sequence[WrittenRow]) -> Step:
    assert run.loss is not None
    step, trained = [Row(fields, list(map(run.model, sequences))) for fields, sequences in rows], _trained(run)
    loss = sum((term(step) for term in run.terms), run.loss(step))
    for parameter in trained.values():
        parameter.grad = torch.zeros_like(parameter)
    if loss.requires_grad:
        loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in trained.items()}
