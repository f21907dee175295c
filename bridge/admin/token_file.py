"""The file through which the `admin` commands find a running bridge, and authenticate to it.

Each start writes a new token, so a token that was sent to another program on that port opens nothing.
"""

import os
import tempfile
from pathlib import Path

import msgspec
from msgspec import Struct

from bridge.config.addresses import is_postgres_url, split_address
from bridge.config.errors import ConfigError
from bridge.config.snapshot import Snapshot

# Carries the OS user's name, for the audit log.
OPERATOR_HEADER = "X-Operator"
SYSTEM_STATE_DIRECTORY = "/var/lib/scion-a2a-bridge"


class AdminEndpoint(Struct):
    url: str
    token: str
    # The listener's certificate file, which the commands pin. Empty without TLS.
    certificate_path: str = ""


def list_token_paths(snapshot: Snapshot) -> list[Path]:
    """The bridge writes the first path. The commands, which may run as root, read the first that exists."""
    if snapshot.admin.token_file:
        return [Path(snapshot.admin.token_file).expanduser()]
    if not is_postgres_url(snapshot.state.database):
        return [Path(f"{snapshot.state.database}.admin-token")]
    name = f"admin-token-{split_address(snapshot.admin.listen_address)[1]}"
    directory = os.environ.get("STATE_DIRECTORY", "").partition(":")[0] or os.path.expanduser("~/.scion")
    return [Path(directory, name), Path(SYSTEM_STATE_DIRECTORY, name)]


def write_token_file(path: Path, endpoint: AdminEndpoint) -> None:
    """Replace `path` with a file that only this OS user can read. Raises ConfigError."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
            file.write(msgspec.json.encode(endpoint))
            file.close()
            os.replace(file.name, path)
    except OSError as error:
        raise ConfigError("admin.token_file", f"cannot write {path}: {error.strerror}") from None


def read_token_file(paths: list[Path]) -> AdminEndpoint:
    """Raises ConfigError."""
    for path in paths:
        try:
            return msgspec.json.decode(path.read_bytes(), type=AdminEndpoint)
        except FileNotFoundError:
            continue
        except OSError as error:
            reason = f"cannot read {path}: {error.strerror}. Run this as the bridge's OS user, or as root"
            raise ConfigError("admin.token_file", reason) from None
        except ValueError:
            raise ConfigError("admin.token_file", f"{path} was not written by the bridge") from None
    raise ConfigError("admin.token_file", f"{paths[0]} does not exist. Is the bridge running?")
