"""For `megamm assemble`: which stock class holds a tower and a language model, and with which config and processor."""

from collections.abc import Callable
from typing import Any

from megamm.errors import UserError
from megamm.families.assembly import llava, qwen3_vl, siglip2, whisper
from megamm.families.assembly.design import Design, Parts

# By the tower's type. A tower that only LLaVA holds has none.
DESIGNS: dict[str, Callable[[Parts], Design]] = {
    **dict.fromkeys(siglip2.TOWERS, siglip2.design),
    **dict.fromkeys(qwen3_vl.TOWERS, qwen3_vl.design),
    **dict.fromkeys(whisper.TOWERS, whisper.design),
}
TOWERS = {
    "--vision-model": tuple(dict.fromkeys((*llava.CLASS_TOKENS, *siglip2.TOWERS, *qwen3_vl.TOWERS))),
    "--audio-model": whisper.TOWERS,
}


def tower_config(config: Any, flag: str) -> Any:
    """Returns the config of a tower on its own, or of the image half of a model such as CLIP or Qwen3-VL."""
    tower = getattr(config, "vision_config", config)
    if tower.model_type in TOWERS[flag]:
        return tower
    if other := next((other for other, types in TOWERS.items() if tower.model_type in types), None):
        raise UserError(f"it is a tower of type {tower.model_type!r}. Give it as {other}.")
    raise UserError(f"a tower of type {tower.model_type!r} is not supported. Use one of: {', '.join(TOWERS[flag])}.")
