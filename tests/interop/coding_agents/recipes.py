"""Installs the pinned coding agents, and reads their recipes from the manual."""

import re
from pathlib import Path

import yaml

from tests.support.peers import install_locked_node_project
from tests.support.tools import ROOT, require_program


def install_coding_agents():
    return install_locked_node_project(Path(__file__).parent)


def load_recipe(heading, directory, model_url):
    """Write the recipe's files in `directory`, and return its entry of `local_agents`."""
    text = (ROOT / "docs/local-agents.md").read_text().partition(f"\n### {heading}\n")[2].partition("\n#")[0]
    replacements = {
        "/opt/agents": install_coding_agents(),
        "/etc/agents": directory,
        "https://model.example.com": model_url,
        "${MODEL_KEY}": "dummy-key",
    }
    for placeholder, value in replacements.items():
        text = text.replace(placeholder, str(value))
    for path, content in re.findall(r"^`(/\S+)`:\n\n```\w+\n(.*?)```", text, re.M | re.S):
        Path(path).parent.mkdir(parents=True)
        Path(path).write_text(content)
    [agent] = yaml.safe_load(re.search(r"```yaml\n(.*?)```", text, re.S)[1])
    agent.setdefault("read_only_paths", []).append(str(Path(require_program("node")).resolve().parents[1]))
    return agent
