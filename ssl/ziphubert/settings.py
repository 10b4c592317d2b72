"""Settings are frozen dataclasses, nested in sections but named in one flat namespace.

A field `max_duration` is the flag `--max-duration`, the TOML key `max_duration` and the same key
in a checkpoint. All three pass through `build`, so they accept and refuse the same values.
"""

import dataclasses
import difflib
import math
import tomllib
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from ziphubert.errors import UserError, require

T = TypeVar("T")
PRESET_DIR = Path(__file__).parent / "presets"

# When a run may continue with another value: at any step, between epochs, or never.
Change = Literal["any", "epoch", "never"]


@dataclass(frozen=True)
class Rules:
    help: str
    low: float | None = None  # inclusive, as is `high`
    high: float | None = None
    above: float | None = None  # exclusive
    change: Change = "any"
    positional: bool = False
    parse: Callable[[str], Any] | None = None  # for text in a notation of its own


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Declare a field, with `dataclasses.MISSING` as the default of a required one."""
    return dataclasses.field(default=default, metadata={"rules": Rules(help, **rules)})


def section(cls: type[T]) -> T:
    """Declare a field that holds another dataclass of settings."""
    return dataclasses.field(default_factory=cls)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def rules_of(field: dataclasses.Field) -> Rules:
    return field.metadata["rules"]


def leaves(cls: Any) -> Iterator[dataclasses.Field]:
    """Every setting of a dataclass and of its sections."""
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            yield from leaves(field.type)
        else:
            yield field


def build(cls: type[T], values: Mapping[str, Any]) -> T:
    """Make `cls` from text or plain values. Names that it does not have are passed over."""
    arguments: dict[str, Any] = {}
    for field in dataclasses.fields(typing.cast(Any, cls)):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            arguments[field.name] = build(field.type, values)
        elif field.name in values:
            arguments[field.name] = _checked(field, values[field.name])
        else:
            require(field.default is not MISSING, f"{flag(field.name)} is required")
    return cls(**arguments)


def flatten(settings: Any) -> dict[str, Any]:
    """The inverse of `build`: plain values that any loader accepts."""
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            flat |= flatten(value)
        else:
            flat[field.name] = _plain(value)
    return flat


def as_text(value: Any) -> str:
    """A value as one would type it after its flag."""
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], list | tuple):
            return str([tuple(item) for item in value]).replace(" ", "")
        return ",".join(map(as_text, value))
    return str(int(value)) if isinstance(value, bool) else "none" if value is None else str(value)


def as_flags(values: Mapping[str, Any]) -> list[str]:
    return [word for name, value in values.items() for word in (flag(name), as_text(value))]


def unknown_name(name: str, cls: type) -> str:
    nearest = difflib.get_close_matches(name, [field.name for field in leaves(cls)], n=1)
    return f"unknown setting {flag(name)}" + "".join(f"; did you mean {flag(n)}?" for n in nearest)


def read_toml(path: Path, cls: type) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: {getattr(error, 'strerror', error)}") from error
    fields = {field.name: field for field in leaves(cls)}
    values = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        try:
            require(name in fields, unknown_name(name, cls))
            require(name not in values, f"{flag(name)} is set twice")
            values[name] = _checked(fields[name], value)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    return values


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESET_DIR.glob("*.toml"))


def read_preset(name: str, tables: Sequence[str] = ("pretrain",)) -> dict[str, Any]:
    """A preset's shared values and then those of `tables`, each on top of `base`'s."""
    names = preset_names()
    require(name in names, f"--preset must be one of {', '.join(names)}, not {name!r}")
    chain = dict.fromkeys(["base", name.removesuffix("-mel"), name])
    files = [tomllib.loads((PRESET_DIR / f"{n}.toml").read_text()) for n in chain]
    values = {k: v for file in files for k, v in file.items() if not isinstance(v, dict)}
    for table in tables:
        for file in files:
            values |= file.get(table, {})
    return values


def plain_value(field: dataclasses.Field, given: Any) -> Any:
    """Text or a plain value, checked, and in the form that a checkpoint has."""
    return _plain(_checked(field, given))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _checked(field: dataclasses.Field, given: Any) -> Any:
    rules = rules_of(field)
    try:
        parsed = rules.parse(given) if rules.parse and isinstance(given, str) else given
        value = _convert(field.type, parsed)
        for number in value if isinstance(value, tuple) else [value]:
            _check_range(number, rules)
    except ValueError as error:
        raise UserError(f"{flag(field.name)} must be {error}, not {given!r}") from None
    return value


def _check_range(number: Any, rules: Rules) -> None:
    if not isinstance(number, int | float):
        return
    if rules.low is not None and number < rules.low:
        raise ValueError(f"at least {rules.low}")
    if rules.above is not None and number <= rules.above:
        raise ValueError(f"above {rules.above}")
    if rules.high is not None and number > rules.high:
        raise ValueError(f"at most {rules.high}")


_TRUTH = dict.fromkeys(["1", "true", "yes"], True) | dict.fromkeys(["0", "false", "no"], False)


def _convert(kind: Any, value: Any) -> Any:
    """Raises ValueError with the words that complete "must be ..."."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if str(value).lower() == "none" else _convert(arguments[0], value)
    if origin is tuple:
        items = value.split(",") if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple) else [items]
        return tuple(_convert(arguments[0], item) for item in items)
    if origin is Literal:
        if str(value).lower() not in arguments:
            raise ValueError(f"one of {', '.join(arguments)}")
        return str(value).lower()
    if kind is bool:
        if str(value).lower() not in _TRUTH:
            raise ValueError("1 or 0")
        return _TRUTH[str(value).lower()]
    if kind in (int, float):
        return _number(kind, value)
    if not isinstance(value, str | Path):
        raise ValueError("text")
    return Path(value).expanduser() if kind is Path else str(value)


def _number(kind: type, value: Any) -> int | float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError("a whole number" if kind is int else "a number")
    return kind(number)
