"""Describes the annotated fields of an options Struct, for flags, saved settings and plugin manifests."""

from typing import Any, NamedTuple, get_args

import msgspec
from msgspec import Meta, Struct


def build_meta(
    description: str, *, variable: str = "", placeholder: str = "", sensitive: bool = False
) -> Meta:
    """Return the last annotation of an option's field. `placeholder` is the flag's metavar."""
    extra = {"variable": variable, "placeholder": placeholder, "sensitive": sensitive}
    return Meta(description=description, extra=extra)


class Option(NamedTuple):
    field: str
    name: str
    type: Any
    default: Any
    description: str
    variable: str
    placeholder: str
    sensitive: bool

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(filter(None, get_args(get_args(self.type)[0])))

    def parse_value(self, value: Any) -> Any:
        """Raises ValueError."""
        if self.choices and (value := str(value).lower()) not in self.choices:
            raise ValueError(f"must be one of {', '.join(self.choices)}")
        try:
            return msgspec.convert(value, self.type, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None

    def __str__(self) -> str:
        return f"{self.name} (${self.variable})" if self.variable else self.name


def list_options(struct_type: type[Struct]) -> tuple[Option, ...]:
    return tuple(
        Option(field.name, field.encode_name, field.type, field.default, meta.description, **meta.extra)
        for field in msgspec.structs.fields(struct_type)
        for meta in field.type.__metadata__[-1:]
    )
