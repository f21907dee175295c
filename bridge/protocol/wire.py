"""Limits, normalizes and validates untrusted JSON. Errors name the invalid field."""

import codecs
import re
from typing import Any

import msgspec

from bridge.protocol.errors import InvalidParams, InvalidRequest, ParseError
from bridge.protocol.model import JsonObject

MAX_QUOTED_CHARACTERS = 200
# Limits on a request excluding `data` and `metadata`, which is the part that Python code traverses.
MAX_PROTOCOL_MEMBERS = 100_000
MAX_PROTOCOL_DEPTH = 64
_MAX_NAME_SPLITS = 8
_TOO_DEEP = "The JSON is nested too deeply"
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{},'))
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_STRING = re.compile(rb'"[^"]*"')
_MISSING_FIELD = re.compile(r"Object missing required field `(\w+)`")
# These fields contain arbitrary JSON, which is never modified.
_OPAQUE = frozenset({"metadata", "data"})


def check_bounds(document: bytes, max_depth: int, max_values: int) -> None:
    """Enforce `max_depth` and `max_values` before parsing `document`. A limit of 0 is disabled.

    A 2-byte value can take 200 bytes once parsed, so a size limit alone would not bound memory.
    """
    if not (max_depth or max_values):
        return
    max_values = max_values or len(document) + 1
    containers = document.count(b"{") + document.count(b"[")
    if containers <= (max_depth or containers) and containers + document.count(b",") < max_values:
        return
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(_BRACES_TO_BRACKETS, _NON_STRUCTURAL_BYTES)
    # A value and its name have at most four quotes. This check bounds the cost of removing the strings.
    if structure.count(b'"') > 4 * max_values:
        raise build_value_limit_error(max_values)
    structure = _STRING.sub(b"", structure.replace(b'""', b""))
    if structure.count(b"[") + structure.count(b",") >= max_values or len(structure) > 2 * max_values:
        raise build_value_limit_error(max_values)
    if not max_depth:
        return
    brackets = structure.replace(b",", b"")
    for _ in range(max_depth):
        brackets = brackets.replace(b"[]", b"")  # each pass removes the innermost level
        if b"[]" not in brackets:
            return
    raise InvalidRequest(f"{_TOO_DEEP}; the limit is {max_depth} levels")


def decode_json(
    document: bytes | msgspec.Raw, kind: Any = Any, *, max_depth: int = 0, max_values: int = 0
) -> Any:
    """Parse JSON, keeping integers exact."""
    if isinstance(document, bytes):
        document = document.removeprefix(codecs.BOM_UTF8)
        check_bounds(document, max_depth, max_values)
    try:
        return msgspec.json.decode(document, type=kind)
    except msgspec.ValidationError as error:
        raise _convert_validation_error(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ParseError(f"The body is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequest(_TOO_DEEP) from None


def convert_value[T](value: Any, kind: type[T]) -> T:
    """Convert parsed JSON to `kind`. Numbers may be strings, as in ProtoJSON and query strings."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _convert_validation_error(error) from None


def check_members(params: JsonObject) -> None:
    """Enforce `MAX_PROTOCOL_MEMBERS` and `MAX_PROTOCOL_DEPTH`, which bound the cost of `normalize_json`."""
    level: list[Any] = [params]
    count = 0
    for _ in range(MAX_PROTOCOL_DEPTH):
        count += sum(map(len, level))
        if count > MAX_PROTOCOL_MEMBERS:
            raise InvalidParams(f"Outside data and metadata, the limit is {MAX_PROTOCOL_MEMBERS} values")
        level = [
            member
            for container in level
            for name, member in (container.items() if isinstance(container, dict) else enumerate(container))
            if isinstance(member, (dict, list)) and name not in _OPAQUE
        ]
        if not level:
            return
    raise InvalidParams(_TOO_DEEP)


def normalize_json(value: Any) -> Any:
    """Copy a protocol object, converting snake_case names to camelCase and omitting nulls."""
    if isinstance(value, dict):
        return {
            _to_camel_case(name) if "_" in name else name: member
            if name in _OPAQUE
            else normalize_json(member)
            for name, member in value.items()
            if member is not None or name == "data"
        }
    if isinstance(value, list):
        return [normalize_json(item) for item in value]
    return value


def filter_objects(value: Any) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def build_field_error(field: str, description: str) -> InvalidParams:
    return InvalidParams(f"{field}: {description}" if field else description, field=field)


def build_value_limit_error(limit: int) -> InvalidRequest:
    return InvalidRequest(f"The JSON has too many values; the limit is {limit}")


def truncate_text(text: str) -> str:
    """Truncate request text to `MAX_QUOTED_CHARACTERS`, for use in an error message."""
    return text if len(text) <= MAX_QUOTED_CHARACTERS else text[:MAX_QUOTED_CHARACTERS] + "..."


def escape_line_breaks(document: bytes) -> bytes:
    """Escape the Unicode line breaks that JSON allows unescaped, because some SSE parsers split at them."""
    if document.isascii():
        return document
    for line_break in "\x85\u2028\u2029":
        document = document.replace(line_break.encode(), b"\\u%04x" % ord(line_break))
    return document


def _to_camel_case(name: str) -> str:
    first, *rest = name.split("_", _MAX_NAME_SPLITS)
    return first + "".join(map(str.capitalize, rest))


def _convert_validation_error(error: msgspec.ValidationError) -> InvalidParams:
    description, separator, path = str(error).rpartition(" - at `$")
    description, path = (description, path.rstrip("`")) if separator else (path, "")
    if missing := _MISSING_FIELD.fullmatch(description):
        path, description = f"{path}.{missing[1]}", "This field is required"
    return build_field_error(truncate_text(path.lstrip(".")), truncate_text(description))
