"""The sample configuration and the manual match the settings and defaults in the code."""

import re
from pathlib import Path

import pytest
import yaml
from msgspec import NODEFAULT, inspect

from bridge.config.loader import load_config
from bridge.config.manager import RESTART_REQUIRED_SETTINGS
from bridge.config.missing_settings import list_missing_settings
from bridge.config.overlay import PUSHED_KEYS
from bridge.config.snapshot import Oidc, Snapshot
from bridge.config.values import Converter

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "etc" / "scion-a2a-bridge.yaml"
MANUAL = (ROOT / "docs" / "configuration.md").read_text()
ENVIRON = {"A2A_API_KEY": "one", "PARTNER_KEY": "two"}


def iter_fields(kind, prefix=""):
    for field in kind.fields:
        item = getattr(field.type, "item_type", None)
        if isinstance(field.type, inspect.StructType):
            yield from iter_fields(field.type, f"{prefix}{field.encode_name}.")
        elif isinstance(item, inspect.StructType) and item.cls is not Oidc:  # described once, as `auth.oidc`
            yield from iter_fields(item, f"{prefix}{field.encode_name}[].")
        else:
            yield prefix + field.encode_name, field


FIELDS = dict(iter_fields(inspect.type_info(Snapshot)))


def iter_values(section, prefix=""):
    for name, value in section.items():
        if prefix + name in FIELDS:
            yield prefix + name, value
        elif isinstance(value, list):
            yield from iter_values(value[0], f"{prefix}{name}[].")
        else:
            yield from iter_values(value, f"{prefix}{name}.")


def uncomment_settings(text):
    return re.sub(r"^( *)# (?= *(- )?[a-z_0-9]+:( |$))", r"\1", text, flags=re.MULTILINE)


def is_default(key, value):
    return Converter().convert_value(value, FIELDS[key].type, key) == FIELDS[key].default


@pytest.mark.parametrize("edit", [str, uncomment_settings])
def test_sample_loads_unmodified_and_uncommented(edit, tmp_path):
    (tmp_path / "sample.yaml").write_text(edit(SAMPLE.read_text()))
    snapshot, warnings, _ = load_config(tmp_path / "sample.yaml", ENVIRON)
    assert (warnings, list_missing_settings(snapshot)) == ([], [])


def test_the_sample_has_every_setting():
    with_alternatives = SAMPLE.read_text().replace("##  ", "#   ").replace("## ", "# ")
    assert set(dict(iter_values(yaml.safe_load(uncomment_settings(with_alternatives))))) == set(FIELDS)


def test_the_samples_commented_values_are_the_real_defaults():
    active_values = dict(iter_values(yaml.safe_load(SAMPLE.read_text())))
    for key, value in iter_values(yaml.safe_load(uncomment_settings(SAMPLE.read_text()))):
        is_example = FIELDS[key].default in ("", (), None, NODEFAULT) and value not in (0, [])
        assert key in active_values or is_example or is_default(key, value), key


def test_the_manual_has_every_setting_with_its_default_and_whether_it_reloads():
    tables = MANUAL.partition("\n## Settings\n")[2].partition("\n## ")[0]
    documented = []
    for names, default in re.findall(r"^\| (`[^|]*) \| ?([^|]*) \|", tables, flags=re.MULTILINE):
        for key in re.findall("`(.*?)`", names):
            documented.append(key)
            if default:
                assert is_default(key, yaml.load(default.strip("`"), yaml.BaseLoader)), key
            else:
                assert not FIELDS[key].default or FIELDS[key].default is NODEFAULT, key
            assert ("†" in names) == any(
                f"{key}.".startswith((f"{each}.", f"{each}[].")) for each in RESTART_REQUIRED_SETTINGS
            ), key
    assert sorted(documented) == sorted(FIELDS)
    assert [key for key in PUSHED_KEYS if f"`{key}`" not in MANUAL] == []


def test_the_manuals_first_example_is_complete(tmp_path):
    (tmp_path / "example.yaml").write_text(MANUAL.split("```")[1].removeprefix("yaml"))
    assert list_missing_settings(load_config(tmp_path / "example.yaml", ENVIRON).snapshot) == []
