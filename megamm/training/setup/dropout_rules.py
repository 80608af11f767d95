"""Where a model has dropout, and the layouts that cannot run it."""

from torch import nn

from megamm.config import Config
from megamm.errors import UserError
from megamm.objectives.objective import Objective


def has_dropout(module: nn.Module) -> bool:
    """Says whether the module itself has dropout, whatever its children have."""
    drops = "drop" in type(module).__name__.lower()
    return any(isinstance(x, float) and x > 0 for name, x in vars(module).items() if drops or "drop" in name)


def check_dropout_fits(config: Config, objective: Objective) -> None:
    _check_ring(config, objective)
    _check_tensor_parallelism(config, objective)


def _check_ring(config: Config, objective: Objective) -> None:
    architecture = objective.architecture
    if not config.parallel.has_ring or not objective.needs.dropout or architecture.family.own_forward:
        return
    for layer in architecture.skeleton.get_submodule(architecture.layers):
        if (attention := getattr(layer, architecture.plan.attention, None)) is not None and has_dropout(attention):
            raise UserError(
                "--cp-comm-type p2p has no attention dropout, which this model has. Use all_gather or a2a, or set "
                "attention_dropout to 0 in the model's config.json."
            )


def _check_tensor_parallelism(config: Config, objective: Objective) -> None:
    """Without sequence parallelism, tensor-parallel ranks hold the same states between a layer's blocks.

    Each would drop other values there, and their copies of the norms' weights would drift apart.
    """
    if config.parallel.tp == 1 or config.parallel.sequence_parallel or not objective.needs.dropout:
        return
    architecture = objective.architecture
    if architecture.family.own_forward:  # Its ranks draw the same numbers.
        return
    plan, path = architecture.plan, f"{architecture.family.decoder}.layers"
    blocks = {plan.attention, plan.linear_attention, plan.mlp}
    for index, layer in enumerate(architecture.skeleton.get_submodule(path)):
        for name, module in layer.named_modules():
            if name.partition(".")[0] not in blocks and has_dropout(module):
                where = f"{path}.{index}.{name}".rstrip(".")
                raise UserError(
                    f"{where} has dropout outside the attention and the MLP, which would make the copies of "
                    "--tensor-model-parallel-size drift apart. Add --sequence-parallel, or set that dropout to 0 in "
                    "the model's config.json."
                )
