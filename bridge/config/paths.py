"""Reads and replaces settings by their dotted names."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from msgspec import Struct, structs


def get_setting(section: Struct, path: str) -> Any:
    return attrgetter(path)(section)


def replace_settings[S: Struct](section: S, changes: Mapping[str, object]) -> S:
    for path, value in changes.items():
        name, _, rest = path.partition(".")
        replacement = replace_settings(getattr(section, name), {rest: value}) if rest else value
        section = structs.replace(section, **{name: replacement})
    return section
