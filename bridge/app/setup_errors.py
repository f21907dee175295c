"""The errors that an operator corrects in the settings or the environment. They need no traceback."""

from bridge.config.errors import ConfigError
from bridge.store.engine import StoreError
from plugin_rpc.errors import PortError

SETUP_ERRORS = (ConfigError, StoreError, PortError)
