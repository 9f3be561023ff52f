"""Parses YAML into plain data, and records the source location of each value."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml

from leafsolve.base.errors import ConfigKey, InputError, OptionError, require_native_format
from leafsolve.config.options import to_plain_data

MAX_CONFIG_BYTES = 2**20
MAX_DEPTH = 48
MAX_VALUES = 100_000  # after expanding aliases

KEY_PATTERN = r'"(?:[^"\\\0-\x1f]|\\["\\nt])*"|[^.="][^.=]*'  # one component of a dotted key, quoted or not

# Replacements for PyYAML's messages, by a substring of those.
SYNTAX_ERROR_HINTS = {
    r"'\t'": "tabs cannot indent YAML: use spaces",
    "expected alphabetic or numeric character": "* and & start YAML aliases and anchors: put a pattern in quotes",
    "'`'": "backticks are not valid in YAML: remove the code fence",
}

KeyPath = tuple[ConfigKey, ...]


class Origin(NamedTuple):
    location: str  # file:line, or the command-line argument that set the value
    base_directory: Path  # for relative paths in the value


class _Loader(yaml.SafeLoader):
    """Resolves plain scalars as YAML 1.2 does: `1e-3` is a number, `010` is ten, and `no` is a string."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]
    depth = 0

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        self.validate_depth(self.flow_level)
        super().fetch_flow_collection_start(TokenClass)

    def scan_to_next_token(self) -> None:
        """Skip tabs too, except in indentation."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            length = next(offset for offset in count() if self.peek(offset) not in " \t")
            if self.allow_simple_key and not self.flow_level and self.peek(length) not in "#\r\n\0":
                return
            self.forward(length)
            super().scan_to_next_token()

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.validate_depth(self.depth)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def validate_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nested more than {MAX_DEPTH} deep", problem_mark=self.get_mark())


_TAG_PREFIX = "tag:yaml.org,2002:"
_MERGE_TAG = _TAG_PREFIX + "merge"
_FLOAT_PATTERN = r"[-+]?(\.\d+|\d+(_\d+)*(\.\d*)?)([eE][-+]?\d+)?"
_SCALAR_TYPES = {  # each tag's pattern and converter
    "null": (r"~|null|Null|NULL|", lambda text: None),
    "bool": (r"true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    "int": (r"[-+]?\d+(_\d+)*", int),
    "float": (_FLOAT_PATTERN, float),
    "merge": (r"<<", str),
}
_CONVERTERS: dict[str, Any] = {_TAG_PREFIX + "str": str}
for _name, (_pattern, _converter) in _SCALAR_TYPES.items():
    _Loader.add_implicit_resolver(_TAG_PREFIX + _name, re.compile(f"(?:{_pattern})$"), None)
    _CONVERTERS[_TAG_PREFIX + _name] = _converter


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `_Loader`, or a YAML 1.1 parser, would resolve to another type."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        """Escape line breaks, so that a string takes one line."""
        return self.represent_scalar(_TAG_PREFIX + "str", data, None if data.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_implicit_resolver(_TAG_PREFIX + "float", re.compile(f"(?:{_FLOAT_PATTERN})$"), None)


def to_yaml(data: Any, flow: bool | None = None, width: int = 120) -> str:
    """Serialize `data` in key order. `flow` forces flow or block style; by default only leaves use flow style."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, default_flow_style=flow, allow_unicode=True, width=width)


def to_yaml_entry(key: str, value: Any) -> str:
    """Serialize one entry of a block mapping, with `value` in flow style. A long `key` takes a line of its own."""
    node = _Dumper(io.StringIO(), default_flow_style=True, sort_keys=False).represent_data({key: value})
    assert isinstance(node, yaml.MappingNode)
    node.flow_style = False
    return str(yaml.serialize(node, Dumper=_Dumper, allow_unicode=True, width=MAX_CONFIG_BYTES)).removesuffix("\n")


def split_dotted_key(key: str) -> list[str]:
    """Return the unquoted components of a key such as `net."conv.1".stride`."""
    return [json.loads(part) if part[0] == '"' else part.strip() for part in re.findall(KEY_PATTERN, key)]


def split_assignment(assignment: str, location: str) -> tuple[str, str]:
    """Return the dotted key and the unparsed value of KEY=VALUE. `location` prefixes the error message."""
    match = re.fullmatch(rf"\s*((?:{KEY_PATTERN})(?:\.(?:{KEY_PATTERN}))*)\s*=(.*)", assignment, re.DOTALL)
    if not match:
        raise InputError(f"{location}: should be KEY=VALUE, such as solver.base_lr=1e-3")
    return match[1].strip(), match[2]


def parse_argument(text: str, location: str) -> Document:
    """Parse YAML from a command-line argument. Every value gets `location`, without a line number."""
    return _DocumentParser(location, Path(), has_line_numbers=False).parse(text)


def format_assignments(overrides: Iterable[str] | Mapping[str, Any]) -> list[str]:
    """Return `overrides` as a list of KEY=VALUE strings."""
    if isinstance(overrides, Mapping):
        return [f"{key}={json.dumps(to_plain_data(value), ensure_ascii=False)}" for key, value in overrides.items()]
    return [overrides] if isinstance(overrides, str) else list(overrides)


class Document:
    """A config's data, and the origin of each value by its key path."""

    def __init__(self, data: Any, origins: dict[KeyPath, Origin]) -> None:
        self.data = data
        self.origins = origins

    @staticmethod
    def from_file(path: Path) -> Document:
        """Parse the YAML file at `path`, within the limits on size, depth and value count."""
        require_native_format(path)
        try:
            with path.open("rb") as file:
                content = file.read(MAX_CONFIG_BYTES + 1)
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from error
        if len(content) > MAX_CONFIG_BYTES:
            raise InputError(f"{path}: a config may be at most {MAX_CONFIG_BYTES // 2**20} MiB")
        if content.count(b",") + content.count(b"\n") > MAX_VALUES:  # parsing that many would take seconds
            raise InputError(f"{path}: a config may hold at most {MAX_VALUES:,} values")
        return _DocumentParser(str(path), path.parent).parse(content)

    @staticmethod
    def from_text(text: str, name: str) -> Document:
        """Parse `text`. Locations use `name` as the file name."""
        return _DocumentParser(name, Path()).parse(text.encode())

    @staticmethod
    def from_overrides(overrides: Iterable[str] | Mapping[str, Any], section: str) -> Document:
        """Return a document of only `overrides`, all of whose keys must lie under `section`."""
        document = Document({section: {}}, {(): Origin(section, Path())})
        for assignment in format_assignments(overrides):
            if not assignment.startswith(f"{section}."):
                raise InputError(f"--set {assignment}: only keys under {section} can be set here")
            document.apply_override(assignment)
        return document

    def get_origin(self, *path: ConfigKey) -> Origin:
        """Return the origin of the value at `path`, or of its nearest ancestor that has one."""
        return next(self.origins[path[:end]] for end in range(len(path), -1, -1) if path[:end] in self.origins)

    @contextmanager
    def locate_errors(self, *path: ConfigKey) -> Iterator[None]:
        """Convert an `OptionError`, whose path is relative to `path`, to an `InputError` with its file and line."""
        try:
            yield
        except OptionError as error:
            raise InputError(f"{self.get_origin(*path, *error.path).location}: {error}") from None

    def replace_subtree(self, path: KeyPath, subtree: Document) -> None:
        """Replace the value at `path`, and its origins, with `subtree`."""
        parent = self.data
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = subtree.data
        self.origins = {keys: origin for keys, origin in self.origins.items() if keys[: len(path)] != path}
        self.origins |= {path + keys: origin for keys, origin in subtree.origins.items()}

    def apply_override(self, assignment: str) -> None:
        """Apply `a.b=value`. A list item is selected by its `name`, or by its index from 0.

        A key may be in double quotes. A value that is only punctuation, such as a comma, is a string.
        """
        location = f"--set {assignment}"
        dotted_key, value_text = split_assignment(assignment, location)
        if re.fullmatch(r"[-,|?*#:%\t ]+", value_text):
            value_text = json.dumps(value_text)
        parts = split_dotted_key(dotted_key)
        path: list[ConfigKey] = []
        parent = self.data
        for depth, part in enumerate(parts):
            key = _find_list_index(parent, part) if isinstance(parent, list) else part
            if key is None:
                raise InputError(f"{location}: no item of {'.'.join(parts[:depth])} has the name or position '{part}'")
            path.append(key)
            if depth + 1 < len(parts):
                parent = _ensure_container(parent, key)
                if not parent:  # this override provides all of its contents
                    self.origins[tuple(path)] = Origin(location, Path())
        self.replace_subtree(tuple(path), parse_argument(value_text, location))


def _find_list_index(items: list[Any], selector: str) -> int | None:
    """Return the index of the item whose name or index is `selector`, if there is one."""
    names = [item.get("name") if isinstance(item, dict) else getattr(item, "name", None) for item in items]
    if selector in names:
        return names.index(selector)
    return int(selector) if selector.isdecimal() and int(selector) < len(items) else None


def _ensure_container(parent: Any, key: Any) -> Any:
    """Return `parent[key]` as a dict or a list, converting it in place if necessary."""
    child = parent[key] if isinstance(parent, list) else parent.get(key)
    if hasattr(child, "to_config"):  # an object in a config from Python
        parent[key] = child.to_config()
    elif isinstance(child, str):  # a bare type name
        parent[key] = {"type": child}
    elif not isinstance(child, dict | list):
        parent[key] = {}
    return parent[key]


class _DocumentParser:
    """Converts YAML nodes to plain data, and collects their origins."""

    def __init__(self, name: str, base_directory: Path, has_line_numbers: bool = True) -> None:
        self.name = name
        self.base_directory = base_directory
        self.has_line_numbers = has_line_numbers
        self.origins: dict[KeyPath, Origin] = {}
        self.value_count = 0

    def parse(self, content: bytes | str) -> Document:
        try:
            root = yaml.compose(content, _Loader)
        except yaml.MarkedYAMLError as error:
            raise InputError(self._format_syntax_error(error, content)) from None
        except yaml.reader.ReaderError as error:
            raise InputError(f"{self.name}: is not UTF-8 text at position {error.position}: save it as UTF-8") from None
        self.origins[()] = Origin(self._format_location(root and root.start_mark), self.base_directory)
        return Document(root and self._convert_node(root, (), 0), self.origins)

    def _format_location(self, mark: Any) -> str:
        return f"{self.name}:{mark.line + 1}" if self.has_line_numbers and mark else self.name

    def _format_syntax_error(self, error: yaml.MarkedYAMLError, content: bytes | str) -> str:
        if isinstance(content, bytes) and (no_break_space := re.search(rb"(?m)(?:^ *-?|:)\xc2\xa0", content)):
            line_number = content.count(b"\n", 0, no_break_space.end()) + 1
            return f"{self.name}:{line_number}: has a no-break space: replace it with an ordinary space"
        hints = [hint for substring, hint in SYNTAX_ERROR_HINTS.items() if substring in str(error.problem)]
        message = f"{self._format_location(error.problem_mark)}: {hints[0] if hints else error.problem}"
        if error.context_mark:
            message += f" ({error.context}, from {self._format_location(error.context_mark)})"
        return message

    def _convert_node(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self.value_count += 1
        location = self._format_location(node.start_mark)
        if self.value_count > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(
                f"{location}: with its aliases expanded, holds over {MAX_VALUES:,} values or {MAX_DEPTH} levels"
            )
        self.origins.setdefault(path, Origin(location, self.base_directory))
        if isinstance(node, yaml.SequenceNode) and node.tag == _TAG_PREFIX + "seq":
            return [self._convert_node(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode) and node.tag == _TAG_PREFIX + "map":
            return self._convert_mapping(node, path, depth + 1)
        try:
            return _CONVERTERS[node.tag](node.value)
        except (KeyError, ValueError, TypeError, AttributeError):
            raise InputError(
                f"{location}: cannot be read as {node.tag.replace(_TAG_PREFIX, '!!')}: configs hold plain data"
            ) from None

    def _convert_mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        """Convert explicit keys before merge keys, so that their values and origins take precedence."""
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key, item in sorted(node.value, key=lambda pair: pair[0].tag == _MERGE_TAG):
            location = self._format_location(key.start_mark)
            if key.tag == _MERGE_TAG:
                for source in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    if not isinstance(source, yaml.MappingNode):
                        raise InputError(f"{location}: '<<' takes a mapping, or a list of mappings")
                    merged = self._convert_node(source, path, depth) | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{location}: a key should be a name, not a list or a mapping")
            elif key.value in explicit:
                first_location = self.origins[*path, key.value].location
                raise InputError(f"{location}: '{key.value}' is given twice (first at {first_location})")
            else:
                self.origins.setdefault((*path, key.value), Origin(location, self.base_directory))
                explicit[key.value] = self._convert_node(item, (*path, key.value), depth)
        return merged | explicit
