"""Typed settings from defaults, a YAML file and flags, in that order.

A component declares its settings as a `Section`. Each field is a YAML key and a flag, and its
description is the help.
"""

import argparse
import glob
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar, get_args, get_origin

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from data_utils.support.errors import UserError, suggest
from data_utils.support.foreign_names import translate

MAX_CONFIG_BYTES = 1_000_000
SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )


S = TypeVar("S", bound=Section)


def setting(default: Any, description: str, **limits: Any) -> Any:
    """A field of a `Section`. `limits` are pydantic's: gt, ge, le and so on."""
    return Field(default, description=description, **limits)


def parse_count(value: object) -> object:
    """Read 2M, 1.5B, 1e6 and 1_000_000."""
    text = str(value).strip().lower().replace("_", "")
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+) ?([kmbgt]?)", text)
    if match:
        count = Decimal(match[1]) * SUFFIXES[match[2]]
        if count == int(count):
            return int(count)
    raise ValueError("should be a whole count, such as 20000, 2M, 1.5B or 1e6")


def format_count(count: float) -> str:
    """Format with three significant digits, in the notation that `parse_count` reads."""
    if count < 10_000:
        return f"{count:.0f}"
    rounded = float(f"{count:.3g}")
    power = min(int(math.log10(rounded)) // 3, 4)
    return f"{rounded / 1000**power:g}{' kMBT'[power]}"


def split_commas(value: object) -> object:
    """Let a list be written `a,b,c`."""
    items = value if isinstance(value, list | tuple) else [value]
    parts = [
        part for item in items for part in (item.split(",") if isinstance(item, str) else [item])
    ]
    return [part.strip() if isinstance(part, str) else part for part in parts if part != ""]


def split_pairs(value: object) -> object:
    """Let a mapping be written `a=1,b=2`."""
    parts = split_commas(value)
    if isinstance(parts, list) and all(isinstance(part, str) and "=" in part for part in parts):
        return dict(part.split("=", 1) for part in parts)
    return value


def anchored(name: str) -> str:
    """Make a path or glob absolute if it exists, so that a saved config works from any folder.

    Any other name, such as a hub model's, is returned as it is.
    """
    path = str(Path(name).expanduser().absolute())
    matches = glob.iglob(path, recursive=True)  # noqa: PTH207
    return path if name and (os.path.lexists(path) or any(matches)) else name


Count = Annotated[int, BeforeValidator(parse_count)]
CommaList = BeforeValidator(split_commas)  # as in Annotated[list[int], CommaList]
Pairs = BeforeValidator(split_pairs)
FilePath = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value),
    AfterValidator(lambda value, info: anchored(value) if info.context else value),
]
Paths = Annotated[
    list[FilePath], BeforeValidator(lambda v: [v] if isinstance(v, str | int | float | Path) else v)
]


def validate(section: type[S], values: Mapping[str, Any], *, anchor: bool = False) -> S:
    """Validate values against a section, and raise any problem as a `UserError`.

    With `anchor`, each `FilePath` that exists is made absolute.
    """
    try:
        return section.model_validate(values, context=anchor)
    except ValidationError as failure:
        # A setting may fail in several ways. The deepest error is the most precise, and wins.
        errors = sorted(failure.errors(), key=lambda error: len(error["loc"]))
        problems = {error["loc"][:1]: _describe(section, error) for error in errors}
        raise UserError("\n".join(problems.values())) from None


def _describe(section: type[Section], error: Mapping[str, Any]) -> str:
    # Items are counted from 1, and pydantic's names for the members of a union are left out.
    parts = [part for part in error["loc"] if not re.search(r"\[|^constrained-", str(part))]
    path = [part + 1 if isinstance(part, int) else part for part in parts]
    where = ".".join(map(str, path))
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "extra_forbidden":
        for part in path[:-1]:
            if part in section.model_fields:
                inner = _types_within(section.model_fields[part].annotation)
                section = next(
                    (t for t in inner if isinstance(t, type) and issubclass(t, Section)), section
                )
        name, names = str(path[-1]), section.model_fields
        return f"unknown setting '{where}'.{translate(name, names) or suggest(name, names)}"
    if error["type"] == "missing":
        return f"'{where}' is required."
    if not where or isinstance(error["input"], dict):
        return f"{where}: {message}" if where else message
    return f"{where} is {error['input']!r:.80}, but {message}."


def _types_within(annotation: Any) -> Iterator[Any]:
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from _types_within(argument)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reject a repeated key, where PyYAML would silently keep the last value."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_as_typed(self, node: yaml.ScalarNode) -> object:
        """Keep as text what YAML would alter: 98:1:1, 2024_03_04, 1.10 or `no` may be a name.

        pydantic converts the text if the setting is a number or a boolean.
        """
        text = node.value.lower()
        with suppress(ValueError):
            if json.dumps(json.loads(text)) == text:
                return json.loads(text)
        return node.value


for _tag in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_as_typed)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse YAML text. `source` names the file or flag in an error."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{source} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{source} is nested too deeply.") from None


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in a YAML file, not yet validated."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(
            f"{path} is larger than {MAX_CONFIG_BYTES:,} bytes, so it is not read as a config."
        )
    values = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict | None):
        raise UserError(f"{path} should hold 'key: value' lines.")
    return {str(key): value for key, value in (values or {}).items()}


def find_config(name: str | Path, packaged: Path) -> Path:
    """Find a config by its path or, for a bare name, among the packaged configs."""
    path = Path(name).expanduser()
    bare = [packaged / path, packaged / f"{path}.yaml"] if str(name) == path.name else []
    for candidate in [path, *bare]:
        if candidate.is_file():
            return candidate
    names = ", ".join(
        sorted(file.name for file in packaged.iterdir() if file.suffix in (".yaml", ".conf"))
    )
    raise UserError(f"no config file '{name}'. The packaged ones are: {names}.")


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are `UserError`s, with a hint for an unknown flag.

    If `common` names some settings, `--help` lists only their flags, and `--help-all` every flag.
    """

    def __init__(
        self, prog: str, description: str | None = None, common: Sequence[str] = (), **options: Any
    ) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        options.setdefault("add_help", not common)
        super().__init__(
            prog, description=description, allow_abbrev=False, formatter_class=formatter, **options
        )
        if common:
            short: dict[str, Any] = {"const": common, "nargs": 0, "default": argparse.SUPPRESS}
            self.add_argument("-h", "--help", action=_ShortHelp, help="show common flags", **short)
            self.add_argument("--help-all", action="help", help="show all flags")

    def error(self, message: str) -> NoReturn:
        unknown = re.match(r"unrecognized arguments: (--[^ =]*)", message)
        if not unknown:
            raise UserError(message)
        flag, flags = unknown[1], self._option_string_actions
        negated = flags.get(re.sub("^--no[-_]", "--", flag))
        if negated and negated.const == "true":
            hint = f" Write '{negated.option_strings[0]} false'."
        else:
            hint = translate(flag, flags) or suggest(flag, flags)
        raise UserError(f"unknown flag '{flag}'.{hint}")

    def add_settings(self, section: type[Section], title: str | None = None) -> None:
        """Add a flag for each field. The result has only the flags that are typed, unvalidated."""
        group = self.add_argument_group(title) if title else self
        for name, field in section.model_fields.items():
            if f"--{name}" in self._option_string_actions:
                continue
            options: dict[str, Any] = {"dest": name, "action": _Store, "default": argparse.SUPPRESS}
            types = set(_types_within(field.annotation))
            if types & {list, dict, tuple}:
                options |= {"nargs": "+"}
            elif bool in types:
                options |= {"nargs": "?", "const": "true"}
            text = str(field.description)
            if not field.is_required() and field.default not in (None, [], {}):
                text += f" (default: {field.default})"
            flag = "--" + name.replace("_", "-")
            group.add_argument(flag, metavar="X", help=text.replace("%", "%%"), **options)
            if "_" in name:
                group.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)


class _ShortHelp(argparse.Action):
    """Prints the help with only the flags that `const` names, and exits."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        for action in parser._actions:
            if action.option_strings and action.dest not in ("help", "help_all", *self.const):
                action.help = argparse.SUPPRESS
        parser.print_help()
        parser.exit()


class _Store(argparse.Action):
    """Stores a flag's text, reading `null`, `[...]` and `{key: value}` as YAML."""

    def __call__(
        self, _: Any, namespace: Any, values: str | Sequence[Any] | None, flag: str | None = None
    ) -> None:
        if self.nargs == "+" and hasattr(namespace, self.dest):
            raise UserError(f"{flag} is given twice. List all of its values after one {flag}.")
        value: Any = values[0] if isinstance(values, list) and len(values) == 1 else values
        if isinstance(value, str) and re.fullmatch(r"null|\[.*\]|\{(.*:.*)?\}", value, re.DOTALL):
            value = parse_yaml(value, str(flag))
        setattr(namespace, self.dest, value)
