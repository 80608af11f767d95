"""Turns `--hf-model`, `--hf-revision` and `--add-tokens` into the model's source."""

import dataclasses

from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.checkpoint.weights.base_model import revision_for
from megamm.config import Config
from megamm.errors import UserError
from megamm.hf.added_tokens import add_to_tokenizer, with_vocabulary
from megamm.hf.processor import load_tokenizer
from megamm.hf.proven_source import proven_source
from megamm.hf.source import HFSource, open_source, with_own_forward
from megamm.models.own_forward.added_tokens import why_no_added_tokens


def open_model(config: Config, name: str, loaded: Checkpoint | None = None, resumes: bool = False) -> HFSource:
    """Opens `--hf-model` or what stands in for it. A `loaded` checkpoint's commit and added tokens carry over."""
    source = open_source(name, config.processor.trust_remote_code, revision_for(name, config.model.revision, loaded))
    if config.model.own_forward or (config.parallel.tp > 1 and source.plan.why_no_tp):
        source = with_own_forward(source)
    source = proven_source(source, config.processor)
    earlier = loaded.manifest.get("added_tokens", {}) if loaded else {}
    inherited, given = earlier.get("tokens", []), list(config.model.add_tokens or ())
    if not all(token.strip() for token in given):
        raise UserError("--add-tokens has an empty token. Quote each one, as in '<box>'.")
    if loaded and resumes and (further := [token for token in given if token not in inherited]):
        raise UserError(
            f"--add-tokens {further[0]} was not added in {loaded.folder}. Undo that, or start a new run with "
            "--finetune and another --save folder."
        )
    tokens = tuple(dict.fromkeys([*inherited, *given]))
    if not tokens:
        return source
    ids = add_to_tokenizer(load_tokenizer(source, config.processor.trust_remote_code), tokens)
    stock = source.architecture.sizes.vocabulary
    size = max(stock, max(ids) + 1)
    rows = tuple(sorted({*ids, *range(stock, size), *earlier.get("rows", [])}))
    grown = dataclasses.replace(
        source,
        config=with_vocabulary(source.config, size),
        added_tokens=dict(zip(tokens, ids, strict=True)),
        added_rows=rows,
    )
    if source.family.own_forward and (reason := why_no_added_tokens(source.architecture, grown.architecture, set(ids))):
        raise UserError(f"--add-tokens does not apply to {name}: {reason}. Use tokens that its tokenizer has.")
    return grown
