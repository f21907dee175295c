"""The URL paths of cards and agents, which the server serves and its clients request."""

from bridge.protocol.caller import AgentRef

CARD_PATH = "/.well-known/agent-card.json"
# The second is the path before A2A 0.3.
CARD_PATHS = (CARD_PATH, "/.well-known/agent.json")
DIRECTORY_PATH = "/agents"


def build_agent_path(agent: AgentRef) -> str:
    return f"/projects/{agent.project}/agents/{agent.slug}"
