"""Converts parsed values to typed settings, using the type annotations in `snapshot`."""

import math
import os
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from msgspec import inspect

from bridge.config import restrictions
from bridge.config.document import Scalar
from bridge.config.durations import parse_duration
from bridge.config.errors import ConfigError
from bridge.config.snapshot import Snapshot

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_VARIABLE = re.compile(rf"\$\{{({_NAME})\}}|\A\$({_NAME})\Z")
_OLD_VARIABLE_NAMES = {"SCION_PROJECT_ID": "SCION_GROVE_ID"}
_BOOLEANS = dict.fromkeys(("true", "t", "1", "yes", "y", "on"), True) | dict.fromkeys(
    ("false", "f", "0", "no", "n", "off"), False
)
_MAX_NUMBER = 2**53
# The Go bridge's files write "" for the default of these.
_EMPTY_TEXT_IS_DEFAULT = ("auth.scheme", "bridge.listen_address", "plugin.protocol")
_FEDERATION_HINT = (
    "remove it and list each issuer that the Hub trusts in auth.oidc or auth.oidc_issuers, as in the recipes "
    "of docs/identity-providers.md"
)
_NO_EFFECT = "has no effect here, but looks like a restriction; correct its name or indentation, or remove it"


def normalize_keys(raw: Any, key: str) -> dict[str, Any]:
    """Return the mapping `raw` with its keys normalized to the field names in `snapshot`."""
    section = {restrictions.normalize_name(name): each for name, each in _require_mapping(raw, key).items()}
    if len(section) < len(raw):
        raise ConfigError(key or "the file", "has one key twice, spelled in two ways; keep one")
    return section


def get_setting_type(path: str) -> inspect.Type:
    """The type of the setting with this dotted name."""
    kind: Any = inspect.type_info(Snapshot)
    for name in path.split("."):
        kind = next(field.type for field in kind.fields if field.encode_name == name)
    return kind  # type: ignore[no-any-return]


def find_credential_path(name: str, environ: Mapping[str, str]) -> str:
    """Return the path of the systemd credential `name`, or an empty string if it does not exist."""
    directory = environ.get("CREDENTIALS_DIRECTORY")
    return str(Path(directory, name)) if directory and os.path.isfile(Path(directory, name)) else ""


class Converter:
    """If `environ` is None, `$` is not expanded: the Hub must not read this process's environment."""

    def __init__(self, environ: Mapping[str, str] | None = None, directory: Path | None = None) -> None:
        self._directory = directory
        self._environ = environ
        self.warnings: list[str] = []
        self._is_operator_file = environ is not None
        # An anchored value under an unknown key takes effect through its alias, which is the same object.
        self._converted_ids: set[int] = set()
        self._ignored: list[tuple[str, Any, Callable[[str], bool]]] = []
        # Values of unknown top-level keys, each with the error to raise if no alias uses it.
        self._possible_anchors: list[tuple[Any, ConfigError]] = []

    def ignore_value(self, key: str, raw: Any, is_restriction: Callable[[str], bool]) -> None:
        """Record a value that has no effect, for `check_ignored_values`."""
        self._ignored.append((key, raw, is_restriction))

    def check_ignored_values(self) -> None:
        """Call after `convert_value`. Raises ConfigError if an ignored value contains a restriction."""
        for raw, error in self._possible_anchors:
            members = raw.values() if isinstance(raw, dict) else ()
            if self._converted_ids.isdisjoint(map(id, (raw, *members))):
                raise error
        for key, raw, is_restriction in self._ignored:
            for path in restrictions.find_nested_keys(raw, key, is_restriction, self._converted_ids):
                raise ConfigError(path, _NO_EFFECT)

    def convert_value(self, raw: Any, kind: inspect.Type, key: str) -> Any:
        # Python shares one object between all equal one-character strings.
        if isinstance(raw, dict | list | Scalar) or (isinstance(raw, str) and len(raw) > 1):
            self._converted_ids.add(id(raw))
        extra: dict[str, Any] = {}
        if isinstance(kind, inspect.Metadata):
            extra, kind = kind.extra or {}, kind.type
        match kind:
            case inspect.StructType():
                return self._convert_section(raw, kind, key)
            case inspect.UnionType(types=[inner_type, inspect.NoneType()]):
                return self.convert_value(raw, inner_type, key)
            case inspect.VarTupleType(item_type=item):
                items = self._parse_list(raw, item, key)
                return tuple(
                    self.convert_value(each, item, f"{key}[{index}]") for index, each in enumerate(items)
                )
            case inspect.DictType(value_type=value_type):
                # Its keys are free-form, so a setting that is indented too far would be accepted as one.
                for path in restrictions.find_nested_keys(raw, key, restrictions.is_bridge_specific_name):
                    raise ConfigError(path, _NO_EFFECT)
                if isinstance(value_type, inspect.AnyType):
                    return self._convert_json(_require_mapping(raw, key), key)
                if isinstance(value_type, inspect.StrType):
                    members = _require_mapping(raw, key).items()
                    return {
                        str(name): self.convert_value(text, value_type, f"{key}.{name}")
                        for name, text in members
                    }
                return self._convert_multimap(_require_mapping(raw, key), value_type, key)
        text = self._convert_text(raw, key)
        if extra.get("file") and text:
            return (
                find_credential_path(text, self._environ or {})
                or self._find_sibling_file(text)
                or os.path.expanduser(text)
            )
        try:
            return _parse_scalar(text, kind, extra)
        except ValueError as error:
            raise ConfigError(key, f"{text[:80]!r} cannot be used; {error}") from None

    def _convert_section(self, raw: Any, kind: inspect.StructType, key: str) -> Any:
        fields = {field.encode_name: field for field in kind.fields}
        prefix = f"{key}." if key else ""
        provided = normalize_keys(raw, key)
        values = {}
        for name, value in provided.items():
            if name not in fields:
                self._handle_unknown_key(
                    name, value, [each for each in fields if each not in provided], prefix
                )
            elif value is None and name == "agents":
                values[name] = ()  # removing every entry must not grant access to all agents
            elif self._is_empty_restriction(value, prefix + name):
                message = "has no value, so it would restrict nothing; give it a value, or remove the key"
                raise ConfigError(prefix + name, message)
            elif value == "" and isinstance(fields[name].type, inspect.LiteralType):
                continue  # as in the Go bridge, an empty choice is the default
            elif value is not None:
                values[name] = self.convert_value(value, fields[name].type, prefix + name)
        if key == "rate_limit" and "enabled" not in values and values.keys() & {"requests_per_sec", "burst"}:
            raise ConfigError("rate_limit.enabled", "is required with a rate or burst; write true or false")
        for name, field in fields.items():
            if field.required and not values.get(name):
                raise ConfigError(prefix + name, "is required")
        return kind.cls(**{fields[name].name: value for name, value in values.items()})

    def _is_empty_restriction(self, raw: Any, key: str) -> bool:
        """In a Hub's JSON, null is Go's empty list."""
        path = restrictions.strip_indexes(key)
        if not self._is_operator_file or path not in restrictions.RESTRICTING_SETTINGS:
            return False
        if raw == "" and path in _EMPTY_TEXT_IS_DEFAULT:
            return False
        return raw is None or (isinstance(raw, str) and not self._convert_text(raw, key))

    def _convert_multimap(self, raw: dict[Any, Any], list_type: inspect.Type, key: str) -> dict[str, Any]:
        """Each name has one value or a list. Names are case-sensitive, and a value may contain spaces."""
        return {
            str(name): self.convert_value(
                value if isinstance(value, list) else [value], list_type, f"{key}.{name}"
            )
            for name, value in raw.items()
        }

    def _handle_unknown_key(self, name: str, value: Any, unset_fields: list[str], prefix: str) -> None:
        # A setting of another section is misplaced, not misspelled.
        nearest = [] if restrictions.is_restriction_name(name) else get_close_matches(name, unset_fields, n=1)
        reason = "is not a setting" + (f"; did you mean {prefix}{nearest[0]}?" if nearest else "")
        if (
            restrictions.is_similar_to_restriction(name)
            or (nearest and restrictions.is_restricting_setting(prefix + nearest[0]))
            or (self._is_operator_file and restrictions.is_in_access_section(prefix + name))
        ):
            hint = "" if nearest else " here; correct its name or indentation, or remove it"
            error = ConfigError(prefix + name, reason + hint)
            if prefix or restrictions.is_restriction_name(name):
                raise error
            self._possible_anchors.append((value, error))
        self.ignore_value(prefix + name, value, restrictions.is_similar_to_restriction)
        self.warnings.append(f"{prefix}{name}: {reason}")

    def _parse_list(self, raw: Any, item: inspect.Type, key: str) -> list[Any]:
        if isinstance(raw, list):
            return raw
        is_words = isinstance(raw, str) and not isinstance(item, inspect.StructType)
        if is_words and (words := self._convert_text(raw, key).replace(",", " ").split()):
            return list(words)
        raise ConfigError(key, "must be a list")

    def _find_sibling_file(self, name: str) -> str:
        """Look up a bare `name` in the YAML file's directory, so that both files can be moved together."""
        is_found = self._directory and os.sep not in name and os.path.isfile(self._directory / name)
        return str(self._directory / name) if self._directory and is_found else ""

    def _convert_text(self, raw: Any, key: str) -> str:
        if not isinstance(raw, str | int | float):
            raise ConfigError(key, "must be a single value")
        text = self._expand_variables(str(raw).strip(), key).strip()
        if re.search("[\0\ud800-\udfff]", text):
            raise ConfigError(key, "must be plain text")
        return text

    def _convert_json(self, raw: Any, key: str) -> Any:
        match raw:
            case Scalar():
                return raw.yaml_value
            case str():
                return self._expand_variables(raw, key)
            case list():
                return [self._convert_json(each, key) for each in raw]
            case dict():
                return {str(name): self._convert_json(value, key) for name, value in raw.items()}
        return raw

    def _expand_variables(self, text: str, key: str) -> str:
        environ = self._environ
        if environ is None:
            return text

        def get_variable(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            variable_value = environ.get(name, environ.get(_OLD_VARIABLE_NAMES.get(name, name)))
            if variable_value is None:
                raise ConfigError(key, f"the environment variable {name} is not set; export it")
            return variable_value

        return _VARIABLE.sub(get_variable, text)


def _require_mapping(raw: Any, key: str) -> dict[Any, Any]:
    if not isinstance(raw, dict):
        raise ConfigError(key or "the file", "must hold `key: value` pairs")
    return raw


def _parse_scalar(text: str, kind: inspect.Type, extra: dict[str, Any]) -> object:
    if extra.get("duration"):
        return parse_duration(text)
    match kind:
        case inspect.BoolType():
            return _parse_choice(text, _BOOLEANS, "true or false")
        case inspect.LiteralType(values=values):
            if text.lower() == "federation" and "hubJWT" in values:
                raise ValueError(_FEDERATION_HINT)
            choices = {str(value).lower(): value for value in values}
            return _parse_choice(
                text, choices, "one of " + ", ".join(str(value) for value in values if value)
            )
        case inspect.IntType():
            if extra.get("count") and text.lower() in _BOOLEANS:
                return int(_BOOLEANS[text.lower()])
            return _parse_number(text, int, "a whole number", kind.ge or 0)
        case inspect.FloatType():
            return _parse_number(text, float, "a number", kind.ge or 0)
    return text.lower() if extra.get("slug") else text


def _parse_choice(text: str, choices: Mapping[str, object], hint: str) -> object:
    if text.lower() not in choices:
        raise ValueError(f"write {hint}")
    return choices[text.lower()]


def _parse_number(text: str, parse: type[int | float], type_description: str, minimum: float) -> float:
    try:
        number = parse(text)
    except ValueError:
        number = math.nan
    if not minimum <= number <= _MAX_NUMBER:
        raise ValueError(f"write {type_description}, {minimum} or more")
    return number
