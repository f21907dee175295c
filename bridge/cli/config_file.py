"""The --config and --standalone options, and the default search paths of the YAML file."""

import os
from collections.abc import Callable
from functools import partial

import click

from bridge.config.errors import ConfigError
from bridge.config.go_bridge import is_standalone_requested
from bridge.config.loader import DEFAULT_PATH, Bootstrap, load_config
lazy from bridge.config.manager import ConfigManager

SYSTEM_DIRECTORY = "/etc/scion-a2a-bridge"
# The Hub's Install button writes to the second path, and a Hub launches a plugin with no arguments.
SEARCH_PATHS = (DEFAULT_PATH, f"~/.scion/{DEFAULT_PATH}", f"{SYSTEM_DIRECTORY}/{DEFAULT_PATH}")

config_option = click.option(
    "--config",
    "-config",
    "path",
    metavar="FILE",
    envvar="SCION_A2A_BRIDGE_CONFIG",
    show_envvar=True,
    help=f"The YAML settings. By default the first of {', '.join(SEARCH_PATHS)}.",
)
standalone_option = click.option(
    "--standalone",
    "-standalone",
    is_flag=True,
    help="Take DATABASE_URL and the other settings of the Go bridge's standalone mode from the environment.",
)


def create_config_manager(path: str | None, standalone: bool) -> ConfigManager:
    return ConfigManager(create_settings_loader(path, standalone), _find_config_path(path) or "")


def _find_config_path(path: str | None) -> str | None:
    return path or next((each for each in SEARCH_PATHS if os.path.exists(os.path.expanduser(each))), None)


def create_settings_loader(path: str | None, standalone: bool) -> Callable[[], Bootstrap]:
    """Return a function that loads the settings. The file is optional only in standalone mode."""
    config_path = _find_config_path(path)
    if config_path is None and not (standalone or is_standalone_requested(os.environ)):
        raise ConfigError(
            "--config",
            f"there is no {' or '.join(SEARCH_PATHS)}. Name a file, write one with `scion-a2a-bridge init`, "
            "or try `scion-a2a-bridge demo`",
        )
    return partial(load_config, config_path, standalone=standalone)
