"""A section is a frozen dataclass whose fields are flags, each declared by `flag(...)`, or further sections."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform, get_type_hints

from megamm.config.rules import IGNORED, RESTATED, Check, Condition, NoEffect, Range, Reach

type Rule = Range | Condition | NoEffect | Check | Reach


class Flag(NamedTuple):
    name: str
    metavar: str | None
    help: str
    rules: tuple[Rule, ...]
    is_main: bool
    dest: str  # its name in Megatron's args
    default: Any = None  # for a `bool`, False
    required: bool = False
    parse: Callable[[str], Any] | None = None  # where the field's type does not say how
    choices: Sequence[str] | None = None  # where the type is no Literal
    extend: bool = False  # whether a second use adds to the first
    is_megatrons: bool = False  # Megatron's parser has it, and megamm honours it.
    # The section fills in these.
    field: str = ""
    type: Any = None
    check: Check = IGNORED
    reach: Reach = RESTATED

    def frozen(self, value: Any) -> Any:
        """Returns the field's value for what a parser gives."""
        if self.type is bool:
            return bool(value)
        if isinstance(value, enum.Enum):
            return value.name
        return tuple(value) if isinstance(value, list) else value


def flag(spelling: str, help: str, *rules: Rule, **options: Any) -> Any:
    """Declares a field. `spelling` is as in --help, such as "--seed N". `options` are further fields of `Flag`.

    Of Megatron's flags, --help shows only those whose spelling begins with a star, and --help-all the rest too.
    """
    name, _, metavar = spelling.removeprefix("* ").partition(" ")
    options.setdefault("dest", name[2:].replace("-", "_"))
    return Flag(name, metavar or None, help, rules, spelling.startswith("*"), **options)


megatron = functools.partial(flag, is_megatrons=True)


def flag_for(dest: str) -> str:
    return "--" + dest.replace("_", "-")


class Changes(NamedTuple):
    """What a task or a command changes in the rest of its command line."""

    defaults: Mapping[str, Any] = {}  # by flag
    help: Mapping[str, str] = {}
    refuses: Mapping[tuple[str, ...], str] = {}  # how the flags begin, and what to say after their name
    usage: str | None = None
    description: str | None = None

    def refusal(self, name: str) -> str | None:
        return next((refusal for starts, refusal in self.refuses.items() if name.startswith(starts)), None)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Section:
    FLAGS: ClassVar[dict[str, Flag]] = {}  # its own, by name
    TOPIC: ClassVar[str | None] = None
    CHANGES: ClassVar[Changes] = Changes()
    # The planner makes thousands of copies, so these are worked out once.
    _INNER: ClassVar[tuple[str, ...]] = ()  # its fields that are sections
    _HOLDERS: ClassVar[dict[str, str]] = {}  # by a flag's name in args: its field, or that of its inner section

    def __init_subclass__(cls, topic: str | None = None, check: Check = IGNORED, reach: Reach = RESTATED) -> None:
        """Collects the flags. `topic` is their heading in --help, and `check` and `reach` are their defaults."""
        cls.TOPIC = topic
        cls.FLAGS = {name: one for base in reversed(cls.__bases__) for name, one in getattr(base, "FLAGS", {}).items()}
        for field, kind in get_type_hints(cls).items():
            if isinstance(one := vars(cls).get(field), Flag):
                if one.name in cls.FLAGS:
                    raise TypeError(f"{cls.__name__} declares {one.name} twice")
                own_check = next((rule for rule in one.rules if isinstance(rule, Check)), check)
                own_reach = next((rule for rule in one.rules if isinstance(rule, Reach)), reach)
                default = bool(one.default) if kind is bool else one.default
                filled = one._replace(field=field, type=kind, check=own_check, reach=own_reach, default=default)
                cls.FLAGS[one.name] = filled
                setattr(cls, field, default)
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        cls._INNER = tuple(field for field in get_type_hints(cls) if isinstance(getattr(cls, field, None), Section))
        cls._HOLDERS = {dest: field for field in cls._INNER for dest in getattr(cls, field)._HOLDERS}
        cls._HOLDERS |= {one.dest: one.field for one in cls.FLAGS.values()}

    def problems(self, config: Any) -> Iterable[str]:
        """Returns a message for each broken rule that spans several flags. Each value is within its range by now."""
        return ()

    def sections(self) -> list["Section"]:
        """Returns the sections within this one, then this one."""
        return [*(getattr(self, field) for field in self._INNER), self]

    def settings(self) -> list[tuple[Flag, Any]]:
        """Returns each flag of those sections, with its value."""
        return [(one, getattr(section, one.field)) for section in self.sections() for one in section.FLAGS.values()]

    def value_of(self, name: str) -> Any:
        (section,) = [section for section in self.sections() if name in section.FLAGS]
        return getattr(section, section.FLAGS[name].field)

    def read(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy that has those of the `values` that are its flags'. They are named as in Megatron's args."""
        changed = {self._HOLDERS[dest] for dest in values if dest in self._HOLDERS}
        if not changed:
            return self
        fields = {one.field: one.frozen(values[one.dest]) for one in self.FLAGS.values() if one.field in changed}
        fields |= {field: getattr(self, field).read(values) for field in changed - fields.keys()}
        return type(self)(**vars(self) | fields)

    def with_values(self, **values: Any) -> Self:
        """Does as `read`, but refuses a name that is no flag's."""
        for dest in values:
            if dest not in self._HOLDERS and not any(dest in section._HOLDERS for section in self.sections()):
                raise TypeError(f"{dest} is not a flag's name")
        return self.read(values)
