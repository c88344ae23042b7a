"""From `--config` and its overrides to a config, and from a saved one back again."""

import ast
import dataclasses
import sys
import typing
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from absl import flags

from launch.configs.presets import as_written, named
from launch.configs.shared import RunConfig
from launch.runtime.console import UserError, notice

PREFIX = "config."


class Choice(NamedTuple):
    """A config with its name and, if it is a user's own, the file that made it.

    Attributes:
        config: A `Config` or a `OnePassConfig`.
        original_file: What `file` is a copy of, if it is a workdir's.
    """

    name: str
    config: Any
    file: Path | None = None
    original_file: Path | None = None

    def code(self) -> str:
        """The user's file without its comments and layout; empty for a named config."""
        return code_of(self.file) if self.file else ""


def code_of(file: Path) -> str:
    return ast.unparse(ast.parse(file.read_bytes()))


def _from_file(path: Path, imports_from: Path) -> RunConfig:
    if not path.is_file():
        raise UserError(f"The config file {path} does not exist.")
    if str(imports_from) not in sys.path:
        sys.path.append(str(imports_from))
    # Dataclasses look their annotations up in sys.modules.
    module = sys.modules["bda_jax_user_config"] = ModuleType("bda_jax_user_config")
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except ModuleNotFoundError as error:
        raise UserError(
            f"{path} imports {error.name}, which is neither installed nor in {imports_from}."
        ) from None
    get_config = getattr(module, "get_config", None)
    config = get_config() if callable(get_config) else None
    if not isinstance(config, RunConfig) or type(config) is RunConfig:
        raise UserError(f"{path} must define get_config(), returning a launch.configs.Config.")
    return config


def choose(name_or_file: str, **overrides: Any) -> Choice:
    if not name_or_file.endswith(".py"):
        return Choice(name_or_file, named(name_or_file, **overrides))
    path = Path(name_or_file).expanduser().absolute()
    return Choice(path.stem, dataclasses.replace(_from_file(path, path.parent), **overrides), path)


def implied(name_or_file: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that `overrides` change without naming them. A file's change none."""
    if name_or_file.endswith(".py"):
        return {}
    written, used = vars(as_written(name_or_file, overrides)), named(name_or_file, **overrides)
    return {name: value for name, value in vars(used).items() if value != written[name]}


def _spelled(value: Any) -> str:
    """Return `value` as a flag takes it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def announce_implied(name_or_file: str, overrides: dict[str, Any], label: str = "") -> None:
    """Print the `implied` settings, if there are any, under `label` or else the config's name."""
    if settings := implied(name_or_file, overrides):
        listed = " ".join(f"{name}={_spelled(value)}" for name, value in settings.items())
        notice(f"The overrides of {label or name_or_file} also set: {listed}")


def saved_kind(name: str, copy: Path, original: str | None) -> type[RunConfig]:
    """A saved config's class. A user's own is run from its `copy`, beside its `original`."""
    return type(named(name) if original is None else _from_file(copy, Path(original).parent))


class _IntegerList(flags.ArgumentParser):
    def parse(self, argument: Any) -> tuple[int, ...]:
        if isinstance(argument, tuple):
            return argument
        return tuple(int(entry) for entry in argument.strip("()[], ").split(","))


class _OneOf(flags.ArgumentParser):
    def __init__(self, choices: tuple[Any, ...]) -> None:
        self._choices = {str(choice).lower(): choice for choice in choices}

    def parse(self, argument: Any) -> Any:
        if str(argument).lower() not in self._choices:
            raise ValueError(f"value should be one of <{'|'.join(self._choices)}>")
        return self._choices[str(argument).lower()]


def define_flags(config: RunConfig, values: flags.FlagValues) -> None:
    """A `--config.FIELD` flag for each field."""
    parsers: dict[Any, flags.ArgumentParser] = {
        int: flags.IntegerParser(),
        float: flags.FloatParser(),
        tuple[int, ...]: _IntegerList(),
    }
    types = typing.get_type_hints(type(config))
    for field in dataclasses.fields(config):
        name, kind, default = PREFIX + field.name, types[field.name], getattr(config, field.name)
        help = field.metadata.get("help", field.name)
        if kind is bool:
            flags.DEFINE_bool(name, default, help, values)
        elif typing.get_origin(kind) is Literal:
            choices = typing.get_args(kind)
            help = f"<{'|'.join(map(str, choices)).lower()}>: {help}"
            flags.DEFINE(_OneOf(choices), name, default, help, values)
        elif kind is str:
            flags.DEFINE_string(name, default, help, values)
        else:
            serializer: Any = flags.ListSerializer(",") if kind == tuple[int, ...] else None
            flags.DEFINE(parsers[kind], name, default, help, values, serializer)


def overrides(values: flags.FlagValues) -> dict[str, Any]:
    """The fields that the command line gave."""
    return {
        name.removeprefix(PREFIX): values[name].value
        for name in values
        if name.startswith(PREFIX) and values[name].present
    }
