"""Generates the plugin's JSON manifests from the Python definitions. Run this module to rewrite them."""

import json

from bridge import __version__
from bridge.backends.claude import options as server
from bridge.client import options as client
from bridge.client.tool_specs import TOOLS
from tests.support.tools import ROOT

PLUGIN_DIRECTORY = ROOT / ".claude-plugin"
_TYPES = {str: "string", int: "number", bool: "boolean"}
_AUTO_SERVE = {
    "type": "boolean",
    "title": "autoServe",
    "description": "Start the server with each session",
    "default": False,
}


def _build_option_entry(option, description, choices=()):
    entry = {"type": _TYPES[type(option.default)], "title": option.name, "description": description}
    entry |= {"sensitive": True} if option.sensitive else {"default": option.default}
    return entry | ({"options": list(choices)} if choices else {})


def build_manifests():
    user_config = {
        **{
            option.name: _build_option_entry(option, option.description, option.choices)
            for option in server.OPTIONS
        },
        "autoServe": _AUTO_SERVE,
        **{
            option.name: _build_option_entry(option, f"{option.description} (or ${option.variable})")
            for option in client.OPTIONS
        },
    }
    tools = [
        {
            "name": tool.name,
            "description": tool.description,
            "inputSchema": json.loads(json.dumps(tool.input_schema)),
            "isDeferred": False,
            "isConcurrencySafe": True,
            **({"isReadOnly": True} if tool.read_only else {}),
        }
        for tool in TOOLS
    ]
    return {
        "plugin.json": _read_manifest("plugin.json") | {"version": __version__, "userConfig": user_config},
        "surface.json": _read_manifest("surface.json") | {"tools": tools},
    }


def _read_manifest(name):
    return json.loads((PLUGIN_DIRECTORY / name).read_text())


if __name__ == "__main__":
    for name, content in build_manifests().items():
        (PLUGIN_DIRECTORY / name).write_text(json.dumps(content, indent=2) + "\n")
