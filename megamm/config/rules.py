"""What a flag's declaration can demand: of its value, of the other flags, of the model and of `megamm check`."""

import enum
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from megamm.config import Config


class Range(NamedTuple):
    """A value that is not None must pass `holds`. `refusal` follows the flag's name, with the value for its `{}`."""

    refusal: str
    holds: Callable[[Any], object]


class Condition(NamedTuple):
    """The flag may be given only where `holds`. `refusal` is as a range's."""

    refusal: str
    holds: Callable[["Config"], object]


class NoEffect(NamedTuple):
    """The flag does nothing `where`, but scripts rely on its being accepted. It gets a notice `unless` this holds."""

    where: str
    unless: Callable[["Config"], object]


class Reach(NamedTuple):
    """The models that take the flag. With a `refusal`, one that trains through its own `forward` does not."""

    refusal: str | None


class Check(enum.Enum):
    """How `megamm check` treats a flag."""

    CHECKED = "shapes the computation and does the same on a CPU in fp32, so the miniature's run gets it"
    UNCHECKED = "shapes it too, but is random or chooses a GPU's kernels, so it is listed as not checked"
    IGNORED = "does not shape it, or the check sets its own"


def must_be(bound: str, holds: Callable[[Any], object]) -> Range:
    return Range(f"is {{}}. It must be {bound}", holds)


def needs(other: str, refusal: str | None = None) -> Condition:
    """Demands `other`: a flag that is set, such as "--save", or that has a value, such as "--optimizer sgd"."""
    name, _, value = other.partition(" ")
    refusal = refusal or f"needs {other}. Add that, or remove this flag"
    if value:
        return Condition(refusal, lambda c: c.value_of(name) == value)
    return Condition(refusal, lambda c: c.value_of(name))


def excludes(other: str, refusal: str | None = None) -> Condition:
    """Demands the opposite of `needs`."""
    is_set = needs(other).holds
    return Condition(refusal or f"cannot be combined with {other}. Remove one", lambda c: not is_set(c))


CHECKED, UNCHECKED, IGNORED = Check
ANY_MODEL = Reach(None)
RESTATED = Reach("it works only where megamm restates the `forward`")  # unless a flag or its section says otherwise
POSITIVE = must_be("above 0", lambda x: 0 < x < math.inf)
NOT_NEGATIVE = must_be("0 or more", lambda x: 0 <= x < math.inf)
FRACTION = must_be("from 0 to 1", lambda x: 0 <= x <= 1)
BELOW_ONE = must_be("0 or more, and below 1", lambda x: 0 <= x < 1)
