"""From a command line to a settings dataclass: preset, then `--config`, then flags."""

import argparse
import dataclasses
import importlib
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ziphubert import settings
from ziphubert.errors import UserError
from ziphubert.interop import icefall_flags
from ziphubert.interop.icefall_vocabulary import named_vocabulary

T = TypeVar("T")
SWITCHES = (bool, bool | None)  # their flag alone means 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def parse(cls: type[T], argv: Sequence[str], *, prog: str, description: str | None) -> T:
    """A class may supply its own defaults, with a static method `complete(given values)`.

    Its help then shows those of `base`'s tables `preset_tables`.
    """
    values = _given_values(cls, argv, prog=prog, description=description)
    command, own = _command(prog), {field.name for field in settings.leaves(cls)}
    others = icefall_flags.other_flags(command, own)
    values |= icefall_flags.translate(command, {n: values.pop(n) for n in [*values] if n in others})
    vocabulary = values.get("bpe_model")
    named_vocabulary.set(Path(vocabulary).expanduser() if vocabulary else None)
    if "start_epoch" in own and "exp_dir" in values:
        values = _icefall_settings(values, command) | values
    if complete := getattr(cls, "complete", None):
        return settings.build(cls, complete(values))
    defaults = {field.name: field.default for field in settings.leaves(cls)}
    if preset := values.get("preset", defaults.get("preset")):
        values = settings.read_preset(preset) | values
    return settings.build(cls, values)


def check_flags(command: str, argv: Sequence[str]) -> dict[str, Any]:
    """The values of some flags, checked one by one long before their command can run."""
    cls = importlib.import_module(f"ziphubert.cli.{command}").Settings
    argv = [*_positional_names(cls), *argv]
    values = _given_values(cls, argv, prog=f"ziphubert {command}", description=None)
    given = [field for field in settings.leaves(cls) if field.name in values]
    return {field.name: settings.plain_value(field, values[field.name]) for field in given}


def _given_values(
    cls: type, argv: Sequence[str], *, prog: str, description: str | None
) -> dict[str, Any]:
    """The flags over the `--config` file."""
    parser = _Parser(
        prog=prog,
        usage=" ".join([prog, *_positional_names(cls), "[--FLAG VALUE ...]"]),
        description=description,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", metavar="FILE", help="TOML file of settings; flags win over it")
    tables = getattr(cls, "preset_tables", None)
    _add_flags(parser, parser, cls, settings.read_preset("base", tables) if tables else {})
    own = {field.name for field in settings.leaves(cls)}
    for name in icefall_flags.other_flags(_command(prog), own):
        parser.add_argument(*{settings.flag(name), f"--{name}"}, dest=name, help=argparse.SUPPRESS)
    if "avg" in own and "bpe_model" not in own:  # it opens recognisers
        parser.add_argument(
            "--bpe-model", "--bpe_model", metavar="FILE", help="vocabulary of an icefall model"
        )
    namespace, unknown = parser.parse_known_args(argv)
    if unknown and unknown[0].startswith("--"):
        name = unknown[0][2:].split("=")[0].replace("-", "_")
        raise UserError(settings.unknown_name(name, cls))
    if unknown:
        parser.error(f"unexpected argument {unknown[0]!r}")

    values = vars(namespace)
    if "config" in values:
        values = settings.read_toml(Path(values.pop("config")), cls) | values
    return values


def _command(prog: str) -> str:
    return prog.rpartition(" ")[2]


def _icefall_settings(given: dict[str, Any], command: str) -> dict[str, Any]:
    if not any(Path(given["exp_dir"]).expanduser().glob("*.pt")):
        return {}  # without the wait for torch
    from ziphubert.train.takeover import icefall_settings

    return icefall_settings(given, command)


def _positional_names(cls: type) -> list[str]:
    fields = settings.leaves(cls)
    return [field.name.upper() for field in fields if settings.rules_of(field).positional]


def _add_flags(
    parser: argparse.ArgumentParser, group: Any, cls: Any, shown: dict[str, Any]
) -> None:
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(field.type):
            _add_flags(parser, parser.add_argument_group(field.name), field.type, shown)
            continue
        rules = settings.rules_of(field)
        text = rules.help.replace("%", "%%")
        if (default := shown.get(field.name, field.default)) not in (dataclasses.MISSING, None):
            text += f" (default: {settings.as_text(default)})"
        if rules.positional:
            count = "+" if typing.get_origin(field.type) is tuple else None
            group.add_argument(field.name, metavar=field.name.upper(), nargs=count, help=text)
        else:
            # Underscores are accepted too, as in the TOML file and in icefall's logs.
            bare: dict[str, Any] = {"nargs": "?", "const": "1"} if field.type in SWITCHES else {}
            group.add_argument(settings.flag(field.name), metavar="X", help=text, **bare)
            if "_" in field.name:
                parser.add_argument(f"--{field.name}", help=argparse.SUPPRESS, **bare)
