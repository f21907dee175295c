"""Every setting and its default. Sections and field names are the YAML's."""

from typing import Annotated, Any, Literal, dataclass_transform

from msgspec import Meta, Struct, field, structs

from bridge.protocol.caller import AgentRef

# Seconds. Written in YAML as a Go duration, such as 90s or 1h30m.
Duration = Annotated[float, Meta(ge=0, extra={"duration": True})]
# 0 disables the limit.
Limit = Annotated[int, Meta(ge=0)]
# Never shown by repr.
Secret = Annotated[str, Meta(extra={"secret": True})]
# A file to read. The loader expands `~` and looks for a bare name among systemd's credentials.
File = Annotated[str, Meta(extra={"file": True})]
# A project or agent name as used in URLs. The loader converts it to lower case.
Slug = Annotated[str, Meta(extra={"slug": True})]
# Environment variables, which repr never shows either.
Variables = Annotated[dict[str, str] | None, Meta(extra={"secret": True})]
_SECRET_TYPES = (Secret, Variables)

# How an agent's request to use a tool is decided: by a fixed answer, the task's caller or an operator.
ApprovalPolicy = Literal["", "deny", "allow", "caller", "operator"]

Scheme = Literal["", "apiKey", "bearer", "hubUAT", "hubJWT", "hubBearer", "none"]

MIB = 1024 * 1024
# The project in the URLs of `local_agents`.
LOCAL_PROJECT = "local"


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Section(Struct, frozen=True, kw_only=True):
    def __repr__(self) -> str:
        formatted_fields = (
            f"{info.name}={'<secret>' if info.type in _SECRET_TYPES else repr(getattr(self, info.name))}"
            for info in structs.fields(self)
        )
        return f"{type(self).__name__}({', '.join(formatted_fields)})"


class Provider(Section):
    organization: str = ""
    url: str = ""


class Tls(Section):
    cert: File = ""
    key: File = ""
    client_ca: File = ""


class Bridge(Section):
    listen_address: str = ":8443"
    external_url: str = ""
    provider: Provider = Provider()
    tls: Tls = Tls()
    grpc_listen_address: str = ""
    grpc_external_address: str = ""
    grpc_default_agent: str = ""
    cors_origins: tuple[str, ...] = ()
    async_create: bool = True


class Extension(Section):
    uri: str
    description: str = ""
    required: bool = False
    params: dict[str, Any] | None = None


class CardSkill(Section):
    id: str
    name: str = ""
    description: str = ""
    tags: tuple[str, ...] = ()


class AgentCard(Section):
    """Overrides what a backend reports. It is outside `projects`, which the Hub's push replaces."""

    # The "project/agent" of the card's URL.
    agent: Slug
    description: str = ""
    skills: tuple[CardSkill, ...] = ()
    # Whether the card is served without a credential. Calls still need one.
    public: bool = False


class Cards(Section):
    signing_key: File = ""
    pure_v1: bool = False
    extensions: tuple[Extension, ...] = ()
    agents: tuple[AgentCard, ...] = ()

    def find_agent_card(self, agent: AgentRef) -> AgentCard | None:
        name = str(agent)
        return next((card for card in self.agents if card.agent == name), None)


class Hub(Section):
    endpoint: str = ""
    user: str = ""
    user_id: str = ""
    signing_key: File = ""
    signing_key_secret: str = ""


class IdToken(Section):
    audience: str = ""
    subjects: tuple[str, ...] = ()


class Plugin(Section):
    listen_address: str = "localhost:9090"
    allow_remote: bool = False
    allowed_peers: tuple[str, ...] = ()
    # OS users, by name or uid, that may connect from this machine besides the bridge's own and root.
    allowed_users: tuple[str, ...] = ()
    tls: Tls = Tls()
    id_token: IdToken = IdToken()
    # The protocol that a launched plugin announces. With `grpc`, a listening plugin also rejects net/rpc.
    protocol: Literal["netrpc", "grpc"] = "netrpc"


class ApiKey(Section):
    # Entries with the same name are one caller, which allows key rotation.
    name: str
    key: Secret = ""
    key_file: File = ""
    key_sha256: Secret = ""
    # "project" or "project/agent" entries. If omitted, the key can access every exposed agent.
    agents: tuple[Slug, ...] | None = None
    hub_user: str = ""
    hub_user_id: str = ""
    answer_only: bool = False


class Oidc(Section):
    issuer: str = ""
    audience: str = ""
    required_scopes: tuple[str, ...] = ()
    # Values of `sub`, or verified email addresses. None accepts every subject, and an empty list none.
    allowed_subjects: tuple[str, ...] | None = None
    # Each of these claims must have one of its listed values.
    required_claims: dict[str, tuple[str, ...]] | None = None
    audience_claim: Literal["aud", "client_id"] = "aud"
    # The URL of the metadata document. Defaults to the well-known paths of `issuer`.
    discovery_url: str = ""

    def has_issuer(self, issuer: object) -> bool:
        return isinstance(issuer, str) and issuer.rstrip("/") == self.issuer.rstrip("/")


class Auth(Section):
    scheme: Scheme = ""
    api_key: Secret = ""
    api_key_file: File = ""
    api_key_sha256: Secret = ""
    api_keys: tuple[ApiKey, ...] = ()
    oidc: Oidc = Oidc()
    oidc_issuers: tuple[Oidc, ...] = ()
    allow_none: bool = False
    uat_cache_ttl: Duration = 60

    @property
    def has_key_or_issuer(self) -> bool:
        return bool(self.api_key or self.api_key_sha256 or self.api_keys or self.get_oidc_sections())

    def get_oidc_sections(self) -> dict[str, Oidc]:
        """Return `oidc`, if it is set, and each entry of `oidc_issuers`, by the setting's dotted name."""
        sections = {"auth.oidc": self.oidc} if self.oidc != Oidc() else {}
        return sections | {
            f"auth.oidc_issuers[{index}]": entry for index, entry in enumerate(self.oidc_issuers)
        }


class AgentPool(Section):
    """Several agents behind one URL: either the listed `agents`, or agents created from `template`."""

    name: Slug
    agents: tuple[Slug, ...] = ()
    template: str = ""
    min_agents: Annotated[int, Meta(ge=0)] = 0
    max_agents: int | None = None
    isolation: Literal["shared", "caller"] = "shared"


class Project(Section):
    slug: Slug
    default_template: str = ""
    auto_provision: bool = False
    exposed_agents: tuple[Slug, ...] = ()
    pools: tuple[AgentPool, ...] = ()
    pools_only: bool = False

    def find_pool(self, name: str) -> AgentPool | None:
        for pool in self.pools:
            if pool.name == name:
                return pool
        return None

    def is_exposed(self, slug: str) -> bool:
        is_listed = not self.pools_only and (not self.exposed_agents or slug in self.exposed_agents)
        return is_listed or self.find_pool(slug) is not None


class Approvals(Section, omit_defaults=True, forbid_unknown_fields=True):
    """By ACP's kind of tool. An empty policy is `caller` in a sandbox, and `deny` without one."""

    read: ApprovalPolicy = ""
    search: ApprovalPolicy = ""
    edit: ApprovalPolicy = ""
    move: ApprovalPolicy = ""
    delete: ApprovalPolicy = ""
    think: ApprovalPolicy = ""
    # These can use the network, which the sandbox shares, or make the agent stop asking.
    execute: ApprovalPolicy = "deny"
    fetch: ApprovalPolicy = "deny"
    switch_mode: ApprovalPolicy = "deny"
    other: ApprovalPolicy = "deny"


class LocalAgent(Section, omit_defaults=True, forbid_unknown_fields=True):
    """Also sent to the agent host, which rejects a setting that it is too old to enforce."""

    name: Slug
    # With the driver `claude`, the default is the Agent SDK's copy of Claude Code.
    command: tuple[str, ...] = ()
    driver: Literal["acp", "claude"] = "acp"
    # These four are only for the driver `claude`. The last two hold Claude Code's permission rules.
    instructions: str = ""
    model: str = ""
    allowed_tools: tuple[str, ...] = ()
    denied_tools: tuple[str, ...] = ()
    description: str = ""
    env: Variables = None
    max_processes: Annotated[int, Meta(ge=1)] = 4
    idle_timeout: Duration = 10 * 60
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    # A command that replaces bubblewrap. `command` is appended to it.
    wrapper: tuple[str, ...] = ()
    read_only_paths: tuple[str, ...] = ()
    home_template: str = ""
    workspace_template: str = ""
    workspace_repository: str = ""
    # The model's limit for one response, for an agent that reports a truncated one as complete. 0 is none.
    output_token_limit: Limit = 0
    approvals: Approvals = Approvals()
    approval_timeout: Duration = 5 * 60
    # In the currency that the agent reports. 0 disables the limit.
    max_cost_per_task: float = 0
    max_daily_cost_per_caller: float = 0
    outbox_max_files: Annotated[int, Meta(ge=1)] = 15
    outbox_max_file_mib: Annotated[int, Meta(ge=1)] = 32
    outbox_max_total_mib: Annotated[int, Meta(ge=1)] = 90

    @property
    def uses_bubblewrap(self) -> bool:
        return self.sandbox == "bubblewrap" and not self.wrapper

    def get_approval_policy(self, tool_kind: str) -> tuple[str, ApprovalPolicy]:
        """Return the name of the setting in `approvals` that applies, and its effective value."""
        name = tool_kind if tool_kind in Approvals.__struct_fields__ else "other"
        return name, getattr(self.approvals, name) or ("deny" if self.sandbox == "none" else "caller")


class AgentHost(Section):
    # If empty, the bridge starts its own host.
    socket: str = ""
    # For the bridge's own host. By default it is beside the SQLite file.
    directory: str = ""
    # How long a context waits for the stopped replica that has its workspace.
    failover_timeout: Duration = 10 * 60


class State(Section):
    database: Secret = "scion-a2a-bridge.db"
    # The key that encrypts stored secrets. Defaults to a file in the database's directory.
    key_file: File = ""
    retention: Duration = 30 * 24 * 3600
    # How long a replica keeps its slots and deliveries after its last heartbeat.
    lease: Duration = 10
    # Timeout for one database read or one batch of writes.
    query_timeout: Duration = 10


class Timeouts(Section):
    send_message: Duration = 120
    sse_keepalive: Duration = 4
    push_retry_max: Limit = 3
    task: Duration = 30 * 60
    # How long a task in the input-required state keeps its agent reserved.
    input_reservation_timeout: Duration = field(default=120, name="question_hold")
    # How long a duplicate send returns the original task. 0 disables deduplication.
    retry_window: Duration = 10 * 60


class Replies(Section):
    # Trailing window: how long after its reply an agent's messages can still belong to that turn.
    trailing_window: Duration = field(default=10, name="afterword")
    # Idle timeout: how long an agent must be idle, with no messages, to end a turn without a tagged reply.
    idle_timeout: Duration = field(default=90, name="quiet")
    # Drain timeout: the maximum delay of an agent's next task while it still processes an ended task.
    drain_timeout: Duration = field(default=120, name="drain")
    concurrent_reads: Annotated[int, Meta(ge=1)] = 64


class Provisioning(Section):
    # These two do not count suspended agents.
    agents_per_caller: Limit = 10
    agents_per_project: Limit = 100
    total_agents_per_project: Limit = 10_000
    # Idle timeouts for an agent that the bridge provisioned. 0 disables the timeout.
    suspend_after: Duration = 30 * 60
    delete_after: Duration = 0


class RateLimit(Section):
    enabled: bool = False
    requests_per_sec: float = 10
    burst: int = 20
    # The number of trusted reverse proxies. `true` means 1.
    trust_proxy: Annotated[int, Meta(extra={"count": True})] = 0


class Limits(Section):
    # These count tasks that are running or queued.
    concurrent_tasks: Limit = 100_000
    tasks_per_caller: Limit = 20_000
    queued_per_agent: Limit = 20_000
    tasks_per_minute: Limit = 0
    # The response to a send that exceeds one of the four limits above.
    refuse_tasks_with: Literal["error", "failed_task"] = "error"
    auth_failures_per_minute: Limit = 20
    request_bytes: Limit = 16 * MIB
    request_deadline: Duration = 60
    # Memory held by all responses that clients have not read yet.
    response_buffer_bytes: Limit = 256 * MIB
    json_depth: Limit = 64
    json_values: Limit = 100_000
    parts: Limit = 1000
    streams_per_caller: Limit = 20_000
    connections: Limit = 50_000
    webhooks_per_task: Limit = 10


class Push(Section):
    allow_networks: tuple[str, ...] = ()
    # How long after a task's last status its outcome is redelivered. 0 disables redelivery rounds.
    redelivery_window: Duration = 24 * 3600


class Logging(Section):
    level: Literal["debug", "info", "warn", "error"] = "info"
    format: Literal["json", "text"] = "json"


class AdminTls(Section):
    cert: File = ""
    key: File = ""


class AdminOidc(Section):
    issuer: str = ""
    discovery_url: str = ""
    client_id: str = ""
    client_secret_file: File = ""
    scopes: tuple[str, ...] = ("openid", "email", "profile")
    # The claims that an ID token needs for each role, as in `Oidc.required_claims`. None grants it to nobody.
    viewer: dict[str, tuple[str, ...]] | None = None
    operator: dict[str, tuple[str, ...]] | None = None
    content_reader: dict[str, tuple[str, ...]] | None = None


class Admin(Section):
    # Empty disables the listener.
    listen_address: str = ""
    external_url: str = ""
    tls: AdminTls = AdminTls()
    # Written at start-up, for the `admin` commands. The default is in `bridge/admin/token_file.py`.
    token_file: str = ""
    # Holds a bearer token that opens only `/metrics`.
    metrics_token_file: File = ""
    oidc: AdminOidc = AdminOidc()


class Snapshot(Section):
    bridge: Bridge = Bridge()
    cards: Cards = Cards()
    hub: Hub = Hub()
    plugin: Plugin = Plugin()
    auth: Auth = Auth()
    projects: tuple[Project, ...] = ()
    local_agents: tuple[LocalAgent, ...] = ()
    agent_host: AgentHost = AgentHost()
    state: State = State()
    timeouts: Timeouts = Timeouts()
    replies: Replies = Replies()
    provisioning: Provisioning = Provisioning()
    rate_limit: RateLimit = RateLimit()
    limits: Limits = Limits()
    push: Push = Push()
    logging: Logging = Logging()
    admin: Admin = Admin()

    @property
    def uses_hub(self) -> bool:
        """False if the bridge serves only `local_agents`."""
        has_hub_settings = self.hub != Hub() or bool(self.projects) or self.auth.scheme.startswith("hub")
        return has_hub_settings or not self.local_agents

    def find_project(self, slug: str) -> Project | None:
        for project in self.projects:
            if project.slug == slug:
                return project
        return None

    def is_exposed(self, agent: AgentRef) -> bool:
        project = self.find_project(agent.project)
        return project is not None and project.is_exposed(agent.slug)

    def find_pool(self, agent: AgentRef) -> AgentPool | None:
        project = self.find_project(agent.project)
        return project.find_pool(agent.slug) if project else None
