"""Parses one row's JSON within the stated limits."""

import json
from typing import Any

from megamm.data import limits
from megamm.errors import BadSample

_TOO_DEEP = f"is nested more than {limits.NESTING} levels deep. Flatten it."


def parse_json(text: str | bytes) -> Any:
    try:
        text = text.decode("utf-8-sig") if isinstance(text, bytes) else text
        value = json.loads(text)
    except UnicodeDecodeError:
        raise BadSample("is not UTF-8 text. Save the file as UTF-8.") from None
    except RecursionError:
        raise BadSample(_TOO_DEEP) from None
    except ValueError as error:
        raise BadSample(f"is not valid JSON ({json_fault(error)}). Fix or remove it.") from None
    level = [value]
    for _ in range(limits.NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [item for held in containers for item in (held.values() if isinstance(held, dict) else held)]
    raise BadSample(_TOO_DEEP)


def json_fault(error: Exception) -> str:
    return f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)[:80]


def parse_field(name: str, value: Any) -> Any:
    """Tables and tool calls often hold a structure as a JSON string."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except BadSample as error:
        raise BadSample(f"has {name} as text that {error}") from None
