"""Next-token prediction through a model's own `forward`: the trial, what its rung refuses, and the summary."""

import dataclasses
import functools
from collections.abc import Iterator

from torch.distributed.fsdp import FSDPModule

from megamm.config import Config
from megamm.data.encoding.whole_sample import TEXT, Calling, WholeSampleEncoder
from megamm.data.model_inputs import ProcessingPart
from megamm.errors import UserError
from megamm.families import unsupported
from megamm.hf.verify_decoder import trial_conditions
from megamm.models.own_forward.architecture import OwnForwardArchitecture
from megamm.models.own_forward.build import shared_blocks
from megamm.models.own_forward.rung import TokenCuts, kind_of
from megamm.models.own_forward.trial.proof import prove_rung
from megamm.objectives.objective import Objective, Setup
from megamm.objectives.plain.causal_lm import plain_causal_lm

TAKES_FSDP = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # not in torch 2.11
_LAYOUTS = {
    "TP": "--tensor-model-parallel-size",
    "PP": "--pipeline-model-parallel-size",
    "CP": "--context-parallel-size",
    "EP": "--expert-model-parallel-size",
}
_OWN_EXPERTS = "its experts compute something else than transformers' interface for them describes"


def through_own_forward(objective: Objective, setup: Setup) -> Objective:
    config, source, model = setup.config, setup.start.source, objective.architecture
    if not isinstance(model, OwnForwardArchitecture):
        return objective
    if refusal := next(_refused_flags(config), None):
        flag, reason = refusal
        raise UserError(f"{flag} does not apply to {source.name}, which trains through its own `forward`: {reason}.")
    processor = setup.processor()
    try:
        with trial_conditions():
            model = dataclasses.replace(model, rung=prove_rung(model, processor))
    except UserError as error:
        raise UserError(f"{source.name}: {unsupported(source.config, str(error))}") from error
    _check_layout(config, source.name, model)
    if (token := model.proven.unread_token) is not None:
        raise UserError(
            f"--add-tokens does not apply to {source.name}: its code does not take the id {token} for a token of text. "
            "Use tokens that its tokenizer has."
        )
    if not model.proven.dispatches_experts:  # Nothing watches its routers then.
        if flags := sorted(flag for flag in config.given if flag.startswith(("--moe-", "--experts-"))):
            raise UserError(f"{flags[0]} does not apply to {source.name}: {_OWN_EXPERTS}. Remove it.")
        objective = dataclasses.replace(objective, coefficients={}, plain=(functools.partial(plain_causal_lm, {}),))

    def encoder() -> WholeSampleEncoder:
        plain = processor, model.family, model.skeleton, config.data.seq_length, config.loss.train_on_prompt
        return WholeSampleEncoder(plain, model.proven.callings, model.proven.logits.width)

    summary = {"rung": describe_rung(config, model), "compute": _describe_compute(config)}
    return dataclasses.replace(
        objective, architecture=model, encoder=encoder, parts=(ProcessingPart(),), summary=summary
    )


def _refused_flags(config: Config) -> Iterator[tuple[str, str]]:
    recompute = config.recompute
    if recompute.selected:
        yield "selective recomputation", "its layers are recomputed whole. Use --recompute-granularity full"
    if config.task != "causal-lm":
        yield f"--task {config.task}", "only next-token prediction runs that way. Use another model"
    for flag, _ in config.settings():
        if flag.name in config.given and flag.reach.refusal:
            yield flag.name, f"{flag.reach.refusal}. Remove the flag"
    if config.sharding.fsdp and not TAKES_FSDP:
        yield "--use-torch-fsdp2", "this torch cannot reduce the gradients of a tower that some ranks skip. Upgrade it"
    if recompute.is_full and recompute.method != "block" and (recompute.num_layers or 1) > 1:
        yield "--recompute-num-layers", "each layer is recomputed apart. Remove it, or add --recompute-method block"


def why_not(model: OwnForwardArchitecture) -> dict[str, str | None]:
    """Returns, for each kind of model parallelism, why the model cannot take it, or None if it can."""
    rung, shared = model.proven, model.shared_by_layers
    apart = rung.tuples if isinstance(rung.tuples, str) else None
    sharing = shared and f"its layers share {shared}"
    with_head = any(name.startswith(f"{model.head}.") for names in model.shared_slots for name in names)
    experts = rung.uneven_experts if rung.dispatches_experts else _OWN_EXPERTS
    return {
        "TP": sharing,
        "PP": apart or (sharing if with_head else None),
        "CP": rung.token_cuts if isinstance(rung.token_cuts, str) else sharing,
        "EP": experts if model.mixtures else "it has no experts behind transformers' experts interface",
    }


def _check_layout(config: Config, name: str, model: OwnForwardArchitecture) -> None:
    reasons = why_not(model)
    for layout, flag in _LAYOUTS.items():
        if (size := config.value_of(flag)) > 1 and reasons[layout]:
            raise UserError(f"{flag} {size} cannot cut {name}: {reasons[layout]}. It takes {_layouts(model)}.")
    if config.sharding.overlap_grad_reduce and not model.layers_are_apart:
        raise UserError(f"--overlap-grad-reduce does not apply to {name}: {_why_together(model)}. Remove the flag.")


def _why_together(model: OwnForwardArchitecture) -> str | None:
    reasons = why_not(model)
    return reasons["PP"] or reasons["TP"]


def _layouts(model: OwnForwardArchitecture) -> str:
    of_data = ["DP", "FSDP"] if TAKES_FSDP else ["DP"]
    return ", ".join([*of_data, *(layout for layout, reason in why_not(model).items() if not reason)])


def describe_rung(config: Config, model: OwnForwardArchitecture) -> str:
    rung, parallel = model.proven, config.parallel
    kinds = [kind for kind, calling in rung.callings.items() if isinstance(calling, Calling)]
    lines = [f"its own forward, on {', '.join(kinds)}; takes packs, {_layouts(model)}"]
    lines += [
        f"no {'text alone' if kind == TEXT else kind}: {reason}"
        for kind, reason in rung.callings.items()
        if isinstance(reason, str)
    ]
    if config.sharding.fsdp and not model.layers_are_apart:
        lines.append(f"FSDP gathers all layers at once: {_why_together(model)}")
    if parallel.tp * parallel.cp > 1 and (whole := _whole_mixers(model, parallel.tp * parallel.cp)):
        lines.append(f"each rank mixes all tokens with all heads in: {', '.join(whole)}")
    return "\n".join(lines)


def _whole_mixers(model: OwnForwardArchitecture, ranks: int) -> list[str]:
    """Returns the classes of the mixers that so many ranks cannot share."""
    cuts = model.proven.token_cuts
    whole = set()
    for layer in model.skeleton.get_submodule(model.layers):
        shared = shared_blocks(model, layer, ranks)
        kinds = (kind_of(name, child) for name, child in layer.named_children() if name not in shared)
        whole |= {kind[1] for kind in kinds if isinstance(cuts, TokenCuts) and kind in cuts.mixers}
    return sorted(whole)


def _describe_compute(config: Config) -> str:
    return f"{'bf16' if config.bf16 else 'fp32'}; transformers' own layers, a sample at a time; {config.optimizer.name}"
