"""Lists the settings in force, each with its source, and with secrets masked."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal

from msgspec import Struct, structs

from bridge.admin.model import Setting
from bridge.config.addresses import is_postgres_url
from bridge.config.manager import ConfigManager
from bridge.config.snapshot import Duration, Secret, Snapshot, Variables

MASK = "********"

# It evaluates the annotations on each call.
_get_fields = cache(structs.fields)


def list_settings(manager: ConfigManager) -> list[Setting]:
    yaml_values, pushed_values = (
        {name: value for name, value, _ in _iter_values(snapshot)}
        for snapshot in (manager.yaml_snapshot, manager.pushed_snapshot)
    )
    default_values = {name: value for name, value, _ in _iter_values(Snapshot())}
    settings, missing = [], object()
    for name, value, field in _iter_values(manager.live.current):
        source: Literal["default", "yaml", "hub", "admin"]
        if value != pushed_values.get(name, missing):
            # The other such value is `bridge.external_url`, which defaults to the listener's address.
            source = "admin" if name.startswith("auth.api_keys") else "default"
        elif value != yaml_values.get(name, missing):
            source = "hub"
        else:
            is_default = value == default_values.get(name, _get_default(field))
            source = "default" if is_default and not _has_setting(manager.yaml_document, name) else "yaml"
        settings.append(Setting(name, _format_value(name, value, field.type), source))
    return settings


def _has_setting(document: Any, name: str) -> bool:
    """Return whether `document` has a non-null value at the dotted path `name`."""
    for key, index in re.findall(r"([^.\[\]]+)(?:\[(\d+)\])?", name):
        document = document.get(key) if isinstance(document, dict) else None
        if index:
            document = (
                document[int(index)] if isinstance(document, list) and int(index) < len(document) else None
            )
    return document is not None


def _get_default(field: structs.FieldInfo) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def _iter_values(section: Struct, prefix: str = "") -> Iterator[tuple[str, Any, structs.FieldInfo]]:
    """Yield the YAML name, value and field of each setting that is not a section."""
    for field in _get_fields(type(section)):
        name, value = prefix + field.encode_name, getattr(section, field.name)
        if isinstance(value, Struct):
            yield from _iter_values(value, f"{name}.")
        elif isinstance(value, tuple) and value and isinstance(value[0], Struct):
            for index, item in enumerate(value):
                yield from _iter_values(item, f"{name}[{index}].")
        else:
            yield name, value, field


def _format_value(name: str, value: Any, annotation: Any) -> Any:
    if name == "state.database":
        return mask_database_url(value) if is_postgres_url(value) else value
    if annotation == Secret:
        return value and MASK
    if annotation == Variables:
        return value and dict.fromkeys(value, MASK)
    # An argument can be a key, as in `--api-key KEY` or `docker run -e NAME=KEY`.
    if name.endswith((".command", ".wrapper")) and len(value) > 1:
        return value[0], MASK
    return f"{value:.15g}s" if annotation == Duration else value


def mask_database_url(url: str) -> str:
    """A password can be in the authority, where it may be unescaped, or in the query."""
    location = re.fullmatch(r"\w+://(?:[^/?@]*@)?([^?@]*)(?:\?[^@]*)?", url)
    return f"postgresql://{MASK}@{location[1] if location else MASK}"
