"""PEFT's adapter_config.json, and the keys of its adapter_model.safetensors."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from megamm.checkpoint.weights.whole import renaming
from megamm.errors import UserError
from megamm.hf.hub import split_commit
from megamm.hf.safetensors_folder import ADAPTER_CONFIG
from megamm.hf.store import Entry
from megamm.models.architecture import Architecture
from megamm.models.lora.adapter import Factors, Lora, as_peft_sees
from megamm.models.lora.targets import adaptable
from megamm.models.lora.token_rows import ROWS

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*?)((?:\.base_layer)*)\.lora_([AB])\.weight")
_ROWS = ".token_adapter.trainable_tokens_delta"  # Despite its name it replaces the rows.
_VARIANTS = """
    use_dora lora_bias fan_in_fan_out layer_replication alora_invocation_tokens use_qalora
    arrow_config use_bdlora velora_config kasa_config monteclora_config
"""
_DEFAULTS = {"lora_alpha": 8, "lora_dropout": 0.0, "use_rslora": False, "alpha_pattern": {}, "bias": "none"}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


def peft_keys(architecture: Architecture) -> dict[str, str]:
    """Returns PEFT's key for each tensor that an adapter holds, by the model's name for it."""
    lora = architecture.lora
    assert lora is not None
    keys = {}
    for name in architecture.skeleton.state_dict():
        if name in lora.factors:
            weight, side = lora.factors[name]
            path = weight.rpartition(".")[0]
            # PEFT wraps a module once for each of its adapted parameters, so the first lies deepest.
            siblings = [other for other in lora.targets if other.rpartition(".")[0] == path]
            keys[name] = f"{_PREFIX}{path}{'.base_layer' * siblings[::-1].index(weight)}.lora_{side}.weight"
        elif name in lora.row_names:
            keys[name] = _PREFIX + name.removesuffix(f".{ROWS}") + _ROWS
        elif name in lora.whole or architecture.is_added(name):
            keys[name] = _PREFIX + name
    return keys


def write_config(folder: Path, architecture: Architecture, base: str | None) -> None:
    lora, patterns = architecture.lora, adaptable(architecture)
    assert lora is not None
    model_class = type(architecture.skeleton)
    (usual, _), *_ = Counter(lora.targets.values()).most_common(1)
    others = {re.escape(patterns[weight]): factors for weight, factors in lora.targets.items() if factors != usual}
    modules = [patterns[weight] for weight in lora.targets if patterns[weight] != weight]
    name, commit = split_commit(base) if base else (None, None)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "base_model_name_or_path": name,
        "revision": commit,
        "task_type": _task_type(architecture),
        "auto_mapping": {"base_model_class": model_class.__name__, "parent_library": model_class.__module__},
        "inference_mode": True,
        "r": usual.rank,
        "lora_alpha": usual.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rank_stabilised,
        "bias": "none",
        "target_modules": _shortened(modules, architecture),
        "rank_pattern": {name: factors.rank for name, factors in others.items()},
        "alpha_pattern": {name: factors.alpha for name, factors in others.items()},
        "modules_to_save": list(_whole_modules(architecture.skeleton, "", lora.whole)) or None,
    }
    if experts := [weight for weight in lora.targets if patterns[weight] == weight]:
        config["target_parameters"] = experts
    if lora.token_rows:
        config["trainable_token_indices"] = dict(lora.token_rows)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def _task_type(architecture: Architecture) -> str | None:
    for addition in architecture.additions:
        if addition.hf_class(architecture.config):
            return addition.peft_task
    return None if architecture.family.takes_media else "CAUSAL_LM"


def _shortened(paths: list[str], architecture: Architecture) -> list[str]:
    """Returns the paths' last names if they match nothing else. PEFT would take some of those for experts."""
    names = sorted({path.rpartition(".")[2] for path in paths})
    matched = {path for path, _ in architecture.skeleton.named_modules() if path.rpartition(".")[2] in names}
    return names if matched == set(paths) and not architecture.sizes.experts else paths


def _whole_modules(module: nn.Module, prefix: str, whole: frozenset[str]) -> Iterator[str]:
    """Yields the modules that train in full. PEFT cannot wrap a list of them, but loads unlisted parameters too."""
    for name, child in module.named_children():
        held = child.state_dict(prefix=f"{prefix}{name}.").keys()
        if held and held <= whole and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield prefix + name
        elif not whole.isdisjoint(held):
            yield from _whole_modules(child, f"{prefix}{name}.", whole)


def read_adapter(folder: Path, entries: Sequence[Entry], stock: Architecture) -> tuple[Lora, dict[str, str]]:
    """Returns the adapter that the tensors make up, and their keys by the model's names."""
    config, weights = _read_config(folder), adaptable(stock)
    tensors = stock.skeleton.state_dict(keep_vars=True)
    to_name, keys, targets, whole = renaming(stock.skeleton, tensors), {}, {}, set()
    shapes = {entry.key.removeprefix(_PREFIX): entry.shape for entry in entries}
    token_rows = {}
    for entry in entries:
        key = entry.key.removeprefix(_PREFIX)
        if key.endswith(_ROWS):
            table = key.removesuffix(_ROWS)
            token_rows[table], keys[f"{table}.{ROWS}"] = _token_ids(folder, config, table, stock), entry.key
            continue
        if (match := _FACTOR.fullmatch(key)) is None:
            name = key if key in tensors else to_name(key)
            whole.add(name)
            fits = name in tensors
        elif weight := _adapted_weight(match, to_name, weights, shapes, stock.skeleton):
            name, shape, fits = f"{weight}_lora.{match[3]}", tensors[weight].shape, True
            rank = entry.shape[-1 if match[3] == "B" else 0] // (shape[0] if len(shape) == 3 else 1)
            targets[weight] = Factors(rank, _alpha_of(config, weights[weight], match[1]))
        else:
            fits = False
        if not fits:
            raise UserError(
                f"{folder} has {entry.key}, which is neither a tensor of this model nor an adapter for one of its "
                "linear layers or fused experts. Use the model and the --task that it was made for. If it adapts a "
                "router, an embedding or the output head, merge it into its model with PEFT."
            )
        keys[name] = entry.key
    whole = {name for name in whole if not stock.is_added(name)}
    ordered = {weight: targets[weight] for weight in weights if weight in targets}
    lora = Lora(ordered, frozenset(whole), config["lora_dropout"], config["use_rslora"], token_rows)
    if (lacking := lora.factors.keys() - keys.keys()) or not targets:
        raise UserError(f"{folder} lacks {min(lacking, default='any factor')}. Save the adapter again.")
    return lora, keys


def _token_ids(folder: Path, config: dict[str, Any], table: str, stock: Architecture) -> tuple[int, ...]:
    """Returns the ids of the adapter's rows. PEFT lists them by a module's last name, or for the embedding alone."""
    ids = config.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((listed for name, listed in ids.items() if table.endswith(name)), None)
    if table not in stock.token_tables or not isinstance(ids, list) or not all(type(one) is int for one in ids):
        raise UserError(
            f"{folder} has rows of {table}, but that is not this model's embedding or head, or "
            "trainable_token_indices does not list them. Merge it into its model with PEFT."
        )
    return tuple(ids)


def _adapted_weight(
    match: re.Match[str], to_name: Any, weights: dict[str, str], shapes: dict[str, Any], model: nn.Module
) -> str | None:
    own = f"{match[1]}.weight"
    if linear := next((name for name in (own, to_name(own)) if name in weights), None):
        return linear
    fused = [to_name(f"{match[1]}.{leaf}") for leaf in ("down_proj", "gate_up_proj")]
    if not all(name in weights for name in fused):
        return None
    if f"{match[1]}.base_layer.lora_A.weight" in shapes:
        return fused[1] if match[2] else fused[0]
    # With one of the two adapted, only the shapes tell which.
    a, b = (shapes.get(f"{match[1]}.lora_{side}.weight", (0, 0)) for side in "AB")
    experts = model.get_submodule(fused[0].rpartition(".")[0])
    return next((x for x in fused if as_peft_sees(experts, model.get_parameter(x)).shape[1:] == (b[0], a[1])), None)


def _alpha_of(config: dict[str, Any], *names: str) -> float:
    """Returns the alpha of the first pattern that ends one of a module's `names`, or else the adapter's."""
    for pattern, alpha in config["alpha_pattern"].items():
        if any(re.match(rf"(.*\.)?({pattern})$", name) for name in names):
            return alpha
    return config["lora_alpha"]


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG
    try:
        given = json.loads(path.read_bytes())
        config: dict[str, Any] = _DEFAULTS | {key: value for key, value in given.items() if value is not None}
        numbers = [config["lora_alpha"], config["lora_dropout"], *config["alpha_pattern"].values()]
        if not all(type(number) in (int, float) and 0 <= number < float("inf") for number in numbers):
            raise ValueError("an alpha or the dropout is not a number of 0 or more")
        list(map(re.compile, config["alpha_pattern"]))
    except (OSError, ValueError, AttributeError, re.error) as error:
        raise UserError(f"{path} cannot be read ({error}). Give a folder that PEFT has saved.") from None
    if variant := next(_variants(config), None):
        raise UserError(f"{path} uses {variant}, and only plain LoRA is supported. Merge it into its model with PEFT.")
    return config


def _variants(config: dict[str, Any]) -> Iterator[str]:
    if config.get("peft_type") != "LORA":
        yield f"peft_type {config.get('peft_type')}"
    yield from (name for name in _VARIANTS.split() if config.get(name))
    if config["bias"] != "none":
        yield "bias"
    yield from (name for name in _CHANGES_THE_BASE if str(config.get("init_lora_weights")).lower().startswith(name))
