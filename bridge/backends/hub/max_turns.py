"""Chooses and checks agents' `max_turns`. A harness reports the end of a turn only if that is above 0.

The value in a create request overrides every default, so it is sent only if the operator has set none.
"""

import msgspec

from bridge.backends.hub.api import HubApi
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.records import HubAgent, Record
from bridge.backends.hub.templates import TemplateFile, build_template_path, find_template

# Never reached, and within the range of a 32-bit integer.
UNLIMITED_TURNS = 1_000_000_000
# Every other template inherits from this one.
BASE_TEMPLATE = "default"
# In the Hub's order of precedence. The YAML parser also reads the JSON.
_CONFIG_FILENAMES = ("scion-agent.yaml", "scion-agent.yml", "scion-agent.json")


class _ProjectSettings(Record):
    default_max_turns: int = 0


class _ServerConfig(msgspec.Struct):
    default_max_turns: int = 0


class _AgentConfig(msgspec.Struct):
    max_turns: int = 0


async def choose_max_turns(api: HubApi, identity: Identity, project_id: str, template: str) -> int:
    """Return `UNLIMITED_TURNS`, or 0 if `identity` can read a default that the agent will inherit."""
    project_path = f"{api.projects_route}/{project_id}/settings"
    project = await api.find_settings(identity, project_path, _ProjectSettings)
    if project and project.default_max_turns > 0:
        return 0
    for name in dict.fromkeys((template, BASE_TEMPLATE)):
        if await _fetch_template_max_turns(api, identity, project_id, name) > 0:
            return 0
    server = await api.find_settings(identity, "admin/server-config", _ServerConfig)
    return 0 if server and server.default_max_turns > 0 else UNLIMITED_TURNS


async def is_max_turns_missing(api: HubApi, identity: Identity, agent_id: str) -> bool:
    """The agent's record omits a limit from its template or the Hub, which only a counted turn reveals."""
    agent = await api.find_settings(identity, f"agents/{agent_id}", HubAgent)
    return agent is not None and not agent.counts_turns


async def _fetch_template_max_turns(api: HubApi, identity: Identity, project_id: str, name: str) -> int:
    template = await find_template(api, identity, project_id, name)
    if template is None:
        return 0
    paths = {file.path for file in template.files or ()}
    filename = next((filename for filename in _CONFIG_FILENAMES if filename in paths), None)
    if filename is None:
        return 0
    path = f"{build_template_path(template.id)}/files/{filename}"
    config_file = await api.find_settings(identity, path, TemplateFile)
    try:
        return msgspec.yaml.decode(config_file.content, type=_AgentConfig).max_turns if config_file else 0
    except msgspec.DecodeError:
        return 0  # The file is empty, or the Hub will reject it with its own error.
