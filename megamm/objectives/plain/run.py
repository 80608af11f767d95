"""`PlainRun`: what an objective tells `megamm check` of its rows, its miniature's flags and its plain loss."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file

from megamm.hf.safetensors_folder import SINGLE_FILE
from megamm.objectives.plain import SAMPLES_A_MICRO_BATCH
from megamm.objectives.plain.model import Forward, Messages, PlainModel

if TYPE_CHECKING:
    from megamm.objectives.objective import Reference


class Row(NamedTuple):
    fields: dict[str, Any]  # as in the data file
    forwards: list[Forward]  # of the model that trains, for each of the row's sequences


Loss = Callable[[Sequence[Row]], torch.Tensor]  # of one step


def as_conversation(number: int, messages: Messages) -> tuple[dict[str, Any], list[Messages]]:
    return {"messages": messages}, [messages]


@dataclass
class PlainRun:
    """The functions in `Objective.plain` fill it in, one after the other, before the miniature trains."""

    model: PlainModel  # the miniature that trains; what --freeze names needs no gradient
    normalization: str
    shrink: Callable[["Reference"], PlainModel]  # writes a miniature of another model, with weights of its own
    label: Callable[..., None]  # runs `megamm label` with these flags on the generated conversations

    # Makes a generated conversation into a row of the data file, and returns the sequences that the row trains too.
    row: Callable[[int, Messages], tuple[dict[str, Any], list[Messages]]] = as_conversation
    flags: dict[str, object] = field(default_factory=dict)  # in place of the user's; None leaves one out
    loss: Loss | None = None  # Without one, the layout is compared with one rank.
    terms: list[Loss] = field(default_factory=list)  # added to it

    def mean(self, token_losses: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns the mean of the samples' token losses, as --loss-normalization defines it."""
        if self.normalization == "micro-batch":
            token_losses = [torch.cat(group) for group in itertools.batched(token_losses, SAMPLES_A_MICRO_BATCH)]
        power = {"token": 1, "sample": 0, "sqrt": 0.5, "micro-batch": 0}[self.normalization]
        shares = [(len(losses) ** power, losses.mean()) for losses in token_losses if len(losses)]
        return torch.stack([share * mean for share, mean in shares]).sum() / sum(share for share, _ in shares)

    def add_module(self, path: str, module: torch.nn.Module) -> None:
        """Gives the model a child that trains, with random weights from which the miniature's run starts too."""
        for parameter in module.requires_grad_().parameters():
            noise = 0.05 * torch.randn_like(parameter)
            parameter.data = noise + parameter.data if parameter.ndim == 1 else noise
        self.model.hf.add_module(path, module)
        file = self.model.folder / SINGLE_FILE
        tensors = load_file(file) | module.state_dict(prefix=f"{path}.")
        file.unlink()  # The loaded tensors may still map it.
        save_file(tensors, file, {"format": "pt"})


def forwards_of(rows: Sequence[Row]) -> list[Forward]:
    return [forward for row in rows for forward in row.forwards]


def without_loss(run: PlainRun) -> None:
    run.loss = None
