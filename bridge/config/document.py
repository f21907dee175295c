"""Reads the YAML file into plain values."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from bridge.config.errors import ConfigError
from bridge.config.restrictions import is_restriction_name

_TAG = "tag:yaml.org,2002:"
_LIST_KEY_LINE = re.compile(r"^ +(\w+): *(?:\[|\r?$)", re.MULTILINE)


class Scalar(str):
    """Source text of a YAML number or boolean. The setting's type selects the conversion, preserving 0123."""

    yaml_value: object


class _Loader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # PyYAML would silently keep only the last of two duplicate keys, such as two `auth:` sections.
        seen: set[Hashable] = set()
        for key, value in node.value if not hasattr(node, "checked") else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    message = f"the key {key.value!r} appears twice"
                    raise yaml.MarkedYAMLError(problem=message, problem_mark=key.start_mark)
                seen.add(key.value)
                _check_hidden_restriction(key.value, value)
        node.checked = True  # type: ignore[attr-defined]  # merging can add valid duplicate keys
        super().flatten_mapping(node)


def _check_hidden_restriction(name: str, node: yaml.Node) -> None:
    """Raise ConfigError for the mistakes that are visible only in the source text of `node`."""
    start, end = node.start_mark, node.end_mark
    location = f"{name} (line {start.line + 1})"
    if isinstance(node, yaml.SequenceNode) and not node.value and start.line < end.line:
        if is_restriction_name(name):
            raise ConfigError(location, "has no entries left; add one, or write [] on one line")
    elif isinstance(node, yaml.ScalarNode) and node.style in ("|", ">") and start.buffer:
        nested_names: list[str] = _LIST_KEY_LINE.findall(start.buffer[start.pointer : end.pointer])
        for nested_name in filter(is_restriction_name, nested_names):
            raise ConfigError(location, f"has {nested_name} inside its text; correct the indentation")


def _construct_scalar(loader: _Loader, node: yaml.ScalarNode) -> Scalar:
    scalar = Scalar(node.value)
    scalar.yaml_value = yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    return scalar


for _kind in ("bool", "int", "float"):
    _Loader.add_constructor(_TAG + _kind, _construct_scalar)
for _kind in ("timestamp", "value"):
    _Loader.add_constructor(_TAG + _kind, lambda _, node: node.value)


def read_document(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(str(path), f"cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # `str(error)` quotes the source line, which can contain a secret.
        location = f"line {error.problem_mark.line + 1}" if error.problem_mark else "the file"
        raise ConfigError(
            str(path), f"{location} is not valid YAML: {_redact_yaml_error(error.problem or '')}"
        ) from None
    except yaml.YAMLError:
        raise ConfigError(str(path), "is not plain text; save it as UTF-8") from None
    except ValueError, KeyError, RecursionError:
        raise ConfigError(str(path), "has a value that YAML cannot read; put it in quotes") from None


def _redact_yaml_error(message: str) -> str:
    # An unquoted secret that starts with * or ! is parsed as an alias or tag, which the message includes.
    has_value = "alias" in message or " tag " in message
    return "put quotes around a value that starts with * or !" if has_value else message
