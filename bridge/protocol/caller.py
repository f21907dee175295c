"""The caller's identity and the target agent of a request."""

from typing import NamedTuple

from msgspec import Struct

# The regular expression for a project or agent slug.
SLUG = "[a-z0-9][a-z0-9-]{0,62}"


class AgentRef(NamedTuple):
    """The project and agent slugs in an agent's URL."""

    project: str
    slug: str

    def __str__(self) -> str:
        return f"{self.project}/{self.slug}"

    @property
    def tenant(self) -> str:
        """The `tenant` of a card's gRPC interface. It has no slash, which some clients do not escape."""
        return f"{self.project}.{self.slug}"

    @classmethod
    def parse(cls, name: str) -> AgentRef:
        """Parse `project.agent` or `project/agent`. Any other `name` yields a ref that matches no agent."""
        project, _, slug = name.partition("/" if "/" in name else ".")
        return cls(project, slug)


class HubUser(Struct, frozen=True, omit_defaults=True):
    email: str
    id: str = ""
    role: str = ""


class Caller(Struct, frozen=True, omit_defaults=True):
    # The task owner key. It is unique across schemes and stable across credential rotation.
    id: str
    # For logs, notices and prompts.
    name: str
    # The Hub user to act as. None selects the bridge's own `hub.user`.
    hub_user: HubUser | None = None
    # The caller's own credential, which the backend forwards unchanged. It is stored apart, encrypted.
    forwarded_token: str | None = None
    # "project" or "project/agent" entries. None allows all exposed agents.
    agents: tuple[str, ...] | None = None
    # The OAuth client that the token was issued to.
    client_id: str = ""
    # What is needed to check the credential again before a queued message is sent, and never a secret: an API
    # key's fingerprint, an OIDC token's claims as JSON, or a Hub token's scheme. Empty in format 1.
    credential: str = ""
    # Whether its streams use the extension `ANSWER_ONLY` without requesting it.
    is_answer_only: bool = False

    def can_use_agent(self, agent: AgentRef) -> bool:
        return self.agents is None or agent.project in self.agents or str(agent) in self.agents

    def has_same_backend_user(self, other: Caller) -> bool:
        return self.hub_user == other.hub_user

    def __repr__(self) -> str:
        return f"Caller({self.id!r})"  # keeps the token out of logs
