"""Looks up the Hub's agent templates."""

from urllib.parse import quote

from bridge.backends.hub.api import HubApi
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.records import Record


class TemplateFile(Record):
    path: str = ""
    content: str = ""


class Template(Record):
    id: str = ""
    files: list[TemplateFile] | None = None


class _TemplateList(Record):
    templates: list[Template] | None = None


async def find_template(api: HubApi, identity: Identity, project_id: str, name: str) -> Template | None:
    """Return None if the Hub lists no template `name` that `identity` can read."""
    # A project's template shadows a global one of the same name.
    for scope in ({"scope": "project", "scopeId": project_id}, {"scope": "global"}):
        listing = await api.find_settings(identity, "templates", _TemplateList, name=name, **scope)
        if listing and listing.templates:
            return listing.templates[0]
    return None


def build_template_path(template_id: str) -> str:
    return f"templates/{quote(template_id, safe='')}"


async def has_template(api: HubApi, identity: Identity, project_id: str, name_or_id: str) -> bool:
    return bool(
        await find_template(api, identity, project_id, name_or_id)
        or await api.find_settings(identity, build_template_path(name_or_id), Template)
    )
