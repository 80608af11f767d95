"""Keeps account of which fields of a row, a message or a part have been read, so that none is dropped unseen."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from megamm.data import limits
from megamm.data.sources.formats.locate import Locator
from megamm.errors import BadSample

_FLAGS = {"0": False, "0.0": False, "false": False, "no": False, "1": True, "1.0": True, "true": True, "yes": True}


class Field(NamedTuple):
    place: str  # empty for a column of the row; otherwise what holds it, such as "message."
    name: str  # as the row writes it
    value: Any

    @property
    def path(self) -> str:
        return self.place + self.name[:80]


@dataclass
class Reading:
    """What is gathered while one row is read."""

    locator: Locator
    ignored: frozenset[str] = frozenset()  # from --ignore-columns
    unread: list[Field] = field(default_factory=list)  # for `unread.check_unread`
    passed_over: list[Field] = field(default_factory=list)  # unread, and known to need no more than a notice
    other_answers: tuple[str, ...] = ()  # that the row accepts beside the one that it trains
    _items: int = 0

    def items(self, value: Any) -> list[Any]:
        """Returns the value as a list, whose items count towards the row's limit."""
        items = as_list(value)
        self._items += len(items)
        if self._items > limits.PARTS:
            raise BadSample(f"has more than {limits.PARTS:,} messages, parts, calls and frames. Split it.")
        return items


class Fields:
    """The fields of one object that have not been read yet. Those left at the end of its `with` block are unread.

    Case does not matter in names, and a null or NaN is an absent field.
    """

    def __init__(self, values: Mapping[Any, Any], reading: Reading, place: str = "") -> None:
        self.reading, self._place = reading, place
        self._left: dict[str, Field] = {}
        if len(values) > limits.PARTS:
            raise BadSample(f"has an object with more than {limits.PARTS:,} fields. Remove those that are not needed.")
        for written, value in values.items():
            name = normal(written)
            if is_null(value) or place + name in reading.ignored:
                continue
            if name in self._left:  # twice, in different case
                reading.unread.append(self._left[name])
            self._left[name] = Field(place, str(written).strip(), value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.reading.unread += self._left.values()

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def left(self) -> dict[str, Field]:
        return dict(self._left)

    def peek(self, name: str) -> Any:
        return self._left[name].value if name in self._left else None

    def filled(self, *names: str) -> str | None:
        """Returns the first of these names whose value is not blank."""
        return next((name for name in names if name in self._left and not is_blank(self._left[name].value)), None)

    def first(self, *names: str) -> str | None:
        """Returns the first of these names that is filled, or else the first that is there."""
        return self.filled(*names) or next((name for name in names if name in self._left), None)

    def take(self, *names: str) -> Any:
        """Reads the `first` of these. None if there is none."""
        name = self.first(*names)
        return None if name is None else self._left.pop(name).value

    def put(self, name: str, written: str, value: Any) -> None:
        self._left[name] = Field(self._place, written, value)

    def drop(self, names: Iterable[str]) -> None:
        """Forgets fields that are known to be harmless."""
        for name in names:
            self._left.pop(name, None)

    def pass_over(self, names: Iterable[str]) -> None:
        """Leaves fields unread with a notice, whatever they hold."""
        self.reading.passed_over += [self._left.pop(name) for name in names if name in self._left]

    def take_first_item(self, name: str, items: list[Any]) -> Any:
        """Reads only the first of the `items` that a field holds. The others get a notice."""
        written = self._left.pop(name).name
        if any(item != items[0] for item in items[1:]):
            self.reading.passed_over.append(Field(self._place, f"{written[:70]}[1:]", items[1:]))
        return items[0]


def normal(name: Any) -> str:
    return str(name).strip().lower()


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def is_null(value: Any) -> bool:
    """Returns whether the value is None or NaN, which pandas writes where a row has no value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, Mapping):  # A table gives a struct all of its fields, even where a row has none.
        return all(map(is_null, value.values()))
    return is_null(value) or (isinstance(value, list | tuple | bytes) and not value)


def as_flag(value: Any) -> bool | None:
    """Reads a yes or a no, as JSON or a spreadsheet writes it. Returns None for anything else."""
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None
