"""Turns the `--lora-*` flags, or an adapter that is given or resumed, into a `Lora`."""

import dataclasses
import functools
from collections import Counter

from megamm.checkpoint.weights.adapter import AdapterWeights
from megamm.checkpoint.weights.on_top import OnTop
from megamm.checkpoint.weights.peft_format import read_adapter
from megamm.config import Config
from megamm.config.model import JOB_TARGETS
from megamm.errors import UserError
from megamm.hf.hub import fetch_adapter
from megamm.hf.safetensors_folder import ADAPTER_FILE, SafetensorsFolder
from megamm.models.architecture import Architecture
from megamm.models.lora.adapter import Factors, Lora
from megamm.models.lora.targets import find_targets, find_whole
from megamm.objectives.objective import Objective, Setup
from megamm.objectives.plain.lora import plain_lora


def with_lora(objective: Objective, setup: Setup) -> Objective:
    """Adds the adapter that the flags ask for, if any. A loaded checkpoint of one wins over `--lora-load`."""
    config, stock, loaded = setup.config, objective.architecture, setup.start.adapter
    if stock.is_frozen:
        return objective
    if loaded is not None and not loaded.has_lora:
        raise UserError(f"{loaded.folder} holds a draft. Load it with pretrain_draft.py.")
    if loaded is not None or config.lora.load is not None:
        folder = loaded.description if loaded else fetch_adapter(config.lora.load or "")
        store = loaded or SafetensorsFolder(folder, ADAPTER_FILE)
        lora, keys = read_adapter(folder, store.entries, stock)
        _check_flags_agree(config, stock, lora, store.folder)
        on_top = OnTop(AdapterWeights, store, keys)
    elif config.lora.rank is not None:
        lora, on_top = _from_flags(config, stock, config.lora.rank), OnTop(AdapterWeights)
    elif flags := config.given.intersection(config.lora.FLAGS):
        raise UserError(f"{min(flags)} needs --lora-rank, or --lora-load.")
    else:
        return objective
    if config.lora.dropout and not objective.needs.dropout:
        raise UserError(f"--lora-dropout has no effect, as --task {config.task} runs without dropout. Remove the flag.")
    if config.lora.dropout is not None:
        lora = dataclasses.replace(lora, dropout=config.lora.dropout)
    lora = _with_token_rows(config, stock, lora, is_checkpoint=loaded is not None)
    _check_peft_can_load(lora, stock)
    return dataclasses.replace(
        objective,
        architecture=dataclasses.replace(stock, lora=lora),
        on_top=on_top,
        plain=(*objective.plain, functools.partial(plain_lora, stock, lora)),
    )


def _from_flags(config: Config, stock: Architecture, rank: int) -> Lora:
    whole = find_whole(stock, config.lora.modules_to_save or ())
    frozen = {name for name in stock.skeleton.state_dict() if stock.part_of(name) in config.optimizer.freeze}
    if both := whole & frozen:
        raise UserError(f"--lora-modules-to-save trains {min(both)}, which --freeze stops. Remove one.")
    weights = find_targets(stock, config.lora.targets or ["language"], whole | frozen)
    whole = frozenset(name for name in whole if not stock.is_added(name))
    return Lora(dict.fromkeys(weights, Factors(rank, config.lora.alpha or 2 * rank)), whole)


def _with_token_rows(config: Config, stock: Architecture, lora: Lora, is_checkpoint: bool) -> Lora:
    """The rows of `--add-tokens` train in each table that does not train in full. An adapter keeps its own."""
    if not lora.token_rows:
        tables = [name for name in stock.token_tables if config.model.add_tokens and f"{name}.weight" not in lora.whole]
        return dataclasses.replace(lora, token_rows=dict.fromkeys(tables, stock.added_rows))
    held = {row for ids in lora.token_rows.values() for row in ids}
    if held != set(stock.added_rows):
        remedy = "Leave --add-tokens out" if is_checkpoint else "Give exactly their tokens to --add-tokens"
        raise UserError(f"the adapter has rows for the token ids {sorted(held)}. {remedy}, or merge the adapter first.")
    return lora


def _check_flags_agree(config: Config, stock: Architecture, lora: Lora, folder: object) -> None:
    wanted = _from_flags(config, stock, 1) if config.lora.targets or config.lora.modules_to_save else lora
    # An adapter that is partly frozen holds more than the flags would make.
    trained = {weight for weight in lora.targets if stock.part_of(weight) not in config.optimizer.freeze}
    agreement = {
        "--lora-rank": config.lora.rank in {factors.rank for factors in lora.targets.values()},
        "--lora-alpha": config.lora.alpha in {factors.alpha for factors in lora.targets.values()},
        # A job does not state its targets, so an adapter that it began with other defaults keeps them.
        "--lora-targets": wanted.targets.keys() == trained or config.lora.targets == (JOB_TARGETS,),
        "--lora-modules-to-save": wanted.whole == lora.whole,
    }
    for flag, agrees in agreement.items():
        if flag in config.given and not agrees:
            raise UserError(f"{flag} is not that of the adapter in {folder}. Leave the flag out: the adapter sets it.")


def _check_peft_can_load(lora: Lora, stock: Architecture) -> None:
    tensors = stock.skeleton.state_dict(keep_vars=True)
    if lora.dropout and any(tensors[weight].ndim == 3 for weight in lora.targets):
        raise UserError("PEFT has no dropout for the adapters of experts. Use --lora-dropout 0.")
    uses = Counter(map(id, tensors.values()))
    if tied := sorted(name for name in lora.whole if uses[id(tensors[name])] > 1):
        raise UserError(
            f"{tied[0]} is tied, and PEFT would untie it to train it beside an adapter. Leave it out of the "
            "modules to save, or start from an untied copy of the model."
        )
