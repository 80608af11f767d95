"""Says whether a model that trains through its own `forward` can be given new tokens by growing its tables."""

from torch import nn

from megamm.models.architecture import Architecture


def why_no_added_tokens(stock: Architecture, grown: Architecture, ids: set[int]) -> str | None:
    """`grown` has a row for each of the tokens `ids`. The trial then shows that the model's code reads those."""
    rows, text = stock.sizes.vocabulary, stock.config.get_text_config()
    if not isinstance(stock.skeleton.get_submodule(stock.embedding), nn.Embedding):
        return "its embedding is no plain table"
    if {len(stock.skeleton.get_submodule(path).weight) for path in stock.token_tables} != {text.vocab_size}:
        return "its embedding and its head have rows for different tokens"
    if others := set(range(rows, grown.sizes.vocabulary)) - ids:
        return f"its tokenizer has the id {min(others)}, which lies beyond the embedding and may have a row elsewhere"
    before, tables = stock.skeleton.state_dict(), {f"{path}.weight" for path in (*stock.token_tables, stock.head)}
    for name, tensor in grown.skeleton.state_dict().items():
        if name in tables and len(tensor) <= max(ids):
            return f"its {name} does not grow with the config's vocab_size"
        if name not in tables and tensor.shape != before[name].shape:
            return f"its {name} would have to grow too"
    if text is not stock.config and "text_config" not in vars(getattr(stock.config, "thinker_config", stock.config)):
        return "its config has no text_config in which to note the new size"
    return None
