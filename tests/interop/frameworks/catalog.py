"""The frameworks under test, each with a lock file in requirements/ and a recipe in the manual."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.peers import install_locked_python_environment
from tests.support.tools import ROOT

MANUAL_PAGE = ROOT / "docs/frameworks.md"


@dataclass(frozen=True)
class Framework:
    name: str
    # The heading of its section in `MANUAL_PAGE`.
    title: str
    requirement: str
    modes: tuple[str, ...]
    # Whether a later turn has the `contextId` of the first.
    keeps_context: bool
    # Disables its telemetry, downloads and version checks.
    variables: dict[str, str] = field(default_factory=dict)
    python_version: str = "3.15"

    @property
    def lock_file(self):
        return Path(__file__).parent / f"requirements/{self.name}.txt"

    def install_environment(self):
        return install_locked_python_environment(self.lock_file, self.python_version)

    def read_recipe(self):
        pattern = rf"^## {self.title}\n\n```python\n(.*?)^```"
        return re.search(pattern, MANUAL_PAGE.read_text(), re.M | re.S)[1]


FRAMEWORKS = (
    Framework(
        "litellm",
        "LiteLLM",
        "litellm",
        ("blocking", "streaming"),
        keeps_context=False,
        variables={
            f"LITELLM_LOCAL_{download}": "True"
            for download in (
                "MODEL_COST_MAP",
                "ANTHROPIC_BETA_HEADERS",
                "AUTOROUTER_PRESETS",
                "BLOG_POSTS",
                "POLICY_TEMPLATES",
            )
        },
    ),
    Framework(
        "agent_framework",
        "Microsoft Agent Framework",
        "agent-framework-a2a",
        ("blocking", "streaming"),
        keeps_context=True,
        variables={
            "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
            "AGENT_FRAMEWORK_FEATURE_MASK_DISABLED": "true",
        },
    ),
    Framework("strands", "Strands", "strands-agents[a2a]", ("streaming",), keeps_context=False),
    Framework("adk", "Google ADK", "google-adk[a2a]", ("blocking", "streaming"), keeps_context=True),
    Framework(
        "crewai",
        "CrewAI",
        "crewai[a2a]",
        ("polling", "streaming", "answer_only_key", "trusted"),
        keeps_context=True,
        variables={
            "CREWAI_DISABLE_TELEMETRY": "true",
            "CREWAI_DISABLE_TRACKING": "true",
            "CREWAI_DISABLE_VERSION_CHECK": "true",
            "CREWAI_TRACING_ENABLED": "false",
        },
        python_version="3.13",
    ),
)
