"""Go's gob encoding, with no I/O. Each direction of a stream has its own Encoder or Decoder.

Structs are dicts by field name, without their zero fields; maps are dicts; slices and arrays are lists.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from plugin_rpc.errors import WireError
from plugin_rpc.limits import (
    MAX_GOB_DEFINITION_BYTES,
    MAX_GOB_DEPTH,
    MAX_GOB_TYPES,
    MAX_GOB_VALUES,
    MAX_MESSAGE_BYTES,
)

BOOL, INT, UINT, FLOAT, BYTES, STRING = range(1, 7)
FIRST_USER_TYPE = 64
_MAX_UINT_BYTES = 9


@dataclass(frozen=True, eq=False, slots=True)
class Slice:
    element: Type


@dataclass(frozen=True, eq=False, slots=True)
class Map:
    key: Type
    element: Type


class Struct:
    __slots__ = ("fields",)

    def __init__(self, /, **fields: Type) -> None:
        self.fields = tuple(fields.items())


Type = int | Slice | Map | Struct
"""An int is a type id: a built-in one, or in a received definition one that the peer defines."""

_COMMON = Struct(Name=STRING, Id=INT)
_SELF_ENCODING = Struct(Common=_COMMON)
_DEFINITION = Struct(
    Array=Struct(Common=_COMMON, Elem=INT, Len=INT),
    Slice=Struct(Common=_COMMON, Elem=INT),
    Struct=Struct(Common=_COMMON, Fields=Slice(Struct(Name=STRING, Id=INT))),
    Map=Struct(Common=_COMMON, Key=INT, Elem=INT),
    Gob=_SELF_ENCODING,
    Binary=_SELF_ENCODING,
    Text=_SELF_ENCODING,
)


class Decoder:
    """Tracks the sender's type definitions, because skipping a field requires decoding it."""

    def __init__(self) -> None:
        self._input = bytearray()
        self._types: dict[int, Type] = {}

    def receive_data(self, data: bytes) -> Iterator[Any]:
        """Yield each complete value. After a WireError the decoder is unusable."""
        self._input += data
        while (message := self._read_message()) is not None:
            reader = _Reader(message, self._types)
            type_id = reader.read_int()
            if type_id < 0:
                if len(message) > MAX_GOB_DEFINITION_BYTES:
                    raise WireError(f"a gob type definition is over {MAX_GOB_DEFINITION_BYTES} bytes")
                self._define_type(-type_id, reader.read_top_level_value(_DEFINITION))
            else:
                yield reader.read_top_level_value(type_id)

    def _read_message(self) -> bytes | None:
        if not self._input:
            return None
        size, start = self._input[0], 1
        if size >= 0x80:
            start += 256 - size
            if start > _MAX_UINT_BYTES:
                raise WireError("a gob message has a malformed length")
            if len(self._input) < start:
                return None
            size = int.from_bytes(self._input[1:start])
        if size > MAX_MESSAGE_BYTES:
            raise WireError(f"a gob message of {size} bytes is over the limit of {MAX_MESSAGE_BYTES}")
        if len(self._input) < start + size:
            return None
        message = bytes(memoryview(self._input)[start : start + size])
        del self._input[: start + size]
        return message

    def _define_type(self, type_id: int, definition: dict[str, Any]) -> None:
        if type_id < FIRST_USER_TYPE or type_id in self._types:
            raise WireError(f"gob type {type_id} is already defined")
        if len(self._types) >= MAX_GOB_TYPES:
            raise WireError(f"a gob stream defines over {MAX_GOB_TYPES} types")
        if len(definition) != 1:
            raise WireError(f"gob type {type_id} is not of exactly one kind")
        [(kind, attributes)] = definition.items()
        defined: Type = BYTES  # a self-encoding type, such as time.Time
        if kind == "Struct":
            defined = Struct(
                **{field.get("Name", ""): field.get("Id", 0) for field in attributes.get("Fields", ())}
            )
        elif kind == "Map":
            defined = Map(attributes.get("Key", 0), attributes.get("Elem", 0))
        elif kind in ("Slice", "Array"):
            defined = Slice(attributes.get("Elem", 0))
        self._types[type_id] = defined


class _Reader:
    """A cursor over one message."""

    __slots__ = ("_data", "_offset", "_remaining_value_count", "_types")

    def __init__(self, data: bytes, types: dict[int, Type]) -> None:
        self._data = data
        self._types = types
        self._offset = 0
        self._remaining_value_count = MAX_GOB_VALUES

    def read_top_level_value(self, kind: Type) -> Any:
        if isinstance(kind, int):
            kind = self._types.get(kind, kind)
        if not isinstance(kind, Struct) and self._read_uint() != 0:
            raise WireError("a bare gob value lacks its leading zero")
        value = self._read_value(kind, 0)
        if self._offset != len(self._data):
            raise WireError("a gob message has bytes after its value")
        return value

    def read_int(self) -> int:
        number = self._read_uint()
        return ~(number >> 1) if number & 1 else number >> 1

    def _read_uint(self) -> int:
        try:
            first_byte = self._data[self._offset]
        except IndexError:
            raise WireError("a gob message ends inside a value") from None
        self._offset += 1
        if first_byte < 0x80:
            return first_byte
        if 256 - first_byte >= _MAX_UINT_BYTES:
            raise WireError("a gob number is over 64 bits")
        return int.from_bytes(self._read_bytes(256 - first_byte))

    def _read_bytes(self, size: int) -> bytes:
        start = self._offset
        self._offset += size
        if self._offset > len(self._data):
            raise WireError("a gob message ends inside a value")
        return self._data[start : self._offset]

    def _read_value(self, kind: Type, depth: int) -> Any:
        self._remaining_value_count -= 1
        if self._remaining_value_count < 0:
            raise WireError(f"a gob message holds over {MAX_GOB_VALUES} values")
        if isinstance(kind, int):
            kind = self._types.get(kind, kind)
            if isinstance(kind, int):
                return self._read_scalar(kind)
        if depth >= MAX_GOB_DEPTH:
            raise WireError(f"a gob value is nested over {MAX_GOB_DEPTH} deep")
        if isinstance(kind, Struct):
            return self._read_struct(kind, depth + 1)
        count = self._read_uint()
        if isinstance(kind, Slice):
            return [self._read_value(kind.element, depth + 1) for _ in range(count)]
        return {
            self._read_map_key(kind.key, depth + 1): self._read_value(kind.element, depth + 1)
            for _ in range(count)
        }

    def _read_map_key(self, kind: Type, depth: int) -> Any:
        key = self._read_value(kind, depth)
        return object() if isinstance(key, list | dict) else key  # Go allows these; we only skip them

    def _read_struct(self, kind: Struct, depth: int) -> dict[str, Any]:
        value = {}
        index = -1
        while index_delta := self._read_uint():
            index += index_delta
            if index >= len(kind.fields):
                raise WireError("a gob struct has a field that its type lacks")
            name, field_kind = kind.fields[index]
            value[name] = self._read_value(field_kind, depth)
        return value

    def _read_scalar(self, kind: int) -> Any:
        if kind == STRING:
            return self._read_bytes(self._read_uint()).decode(errors="replace")  # Go strings are any bytes
        if kind == UINT:
            return self._read_uint()
        if kind == INT:
            return self.read_int()
        if kind == BOOL:
            return self._read_uint() != 0
        if kind == BYTES:
            return self._read_bytes(self._read_uint())
        if kind == FLOAT:
            return struct.unpack("<d", self._read_uint().to_bytes(8))[0]
        raise WireError(f"gob type {kind} is undefined or unsupported")


class Encoder:
    """Defines each type once, just before its first value."""

    def __init__(self) -> None:
        self._ids: dict[Type, int] = {}

    def encode(self, kind: Type, value: Any) -> bytes:
        output = bytearray()
        message = bytearray(_encode_int(self._register_type(kind, output)))
        if not isinstance(kind, Struct):
            message.append(0)
        _write_value(message, kind, value)
        return b"".join((output, _encode_uint(len(message)), message))

    def _register_type(self, kind: Type, output: bytearray) -> int:
        if isinstance(kind, int):
            return kind
        if kind in self._ids:
            return self._ids[kind]
        type_id = self._ids[kind] = FIRST_USER_TYPE + len(self._ids)
        attributes: dict[str, Any] = {"Common": {"Id": type_id}}
        if isinstance(kind, Struct):
            attributes["Fields"] = [
                {"Name": name, "Id": self._register_type(field_kind, output)}
                for name, field_kind in kind.fields
            ]
        else:
            attributes["Elem"] = self._register_type(kind.element, output)
            if isinstance(kind, Map):
                attributes["Key"] = self._register_type(kind.key, output)
        message = bytearray(_encode_int(-type_id))
        _write_value(message, _DEFINITION, {type(kind).__name__: attributes})
        output += _encode_uint(len(message)) + message
        return type_id


def _write_value(output: bytearray, kind: Type, value: Any) -> None:
    if kind == STRING:
        encoded = value.encode(errors="replace")
        output += _encode_uint(len(encoded))
        output += encoded
    elif isinstance(kind, Struct):
        previous_index = -1
        for index, (name, field_kind) in enumerate(kind.fields):
            field = value.get(name)
            if field or (field is not None and isinstance(field_kind, Struct)):
                output += _encode_uint(index - previous_index)
                _write_value(output, field_kind, field)
                previous_index = index
        output.append(0)
    elif isinstance(kind, Slice):
        output += _encode_uint(len(value))
        for element in value:
            _write_value(output, kind.element, element)
    elif isinstance(kind, Map):
        output += _encode_uint(len(value))
        for key, element in value.items():
            _write_value(output, kind.key, key)
            _write_value(output, kind.element, element)
    else:
        output += _NUMBER_ENCODERS[kind](value)


def _encode_uint(number: int) -> bytes:
    if number < 0x80:
        return number.to_bytes()
    size = (number.bit_length() + 7) // 8
    return (256 - size).to_bytes() + number.to_bytes(size)


def _encode_int(number: int) -> bytes:
    return _encode_uint(~number << 1 | 1 if number < 0 else number << 1)


_NUMBER_ENCODERS = {BOOL: _encode_uint, UINT: _encode_uint, INT: _encode_int}
