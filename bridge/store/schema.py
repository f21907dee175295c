"""The tables, as a list of migrations. A released migration never changes.

Names start with `bridge_` so that a Go bridge's file can be reused. Times are milliseconds of store time
(see `clock.py`), except `updated_at` and `wall_time`, which are Unix times.
"""

from bridge.store.engine import StoreError
from bridge.store.transaction import Transaction

LOCK_NAME = "schema"

_FORMAT_1 = """
CREATE TABLE bridge_tasks (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    agent TEXT NOT NULL,
    context_id TEXT NOT NULL,
    lane TEXT NOT NULL,
    state TEXT NOT NULL,
    updated_at BIGINT NOT NULL,
    last_seq BIGINT NOT NULL,
    worked_ms BIGINT NOT NULL DEFAULT 0,
    hooked INTEGER NOT NULL DEFAULT 0,
    followed_on TEXT NOT NULL
) {clustered};
CREATE INDEX bridge_tasks_by_owner ON bridge_tasks (owner, agent, updated_at, id, state);
CREATE INDEX bridge_tasks_by_context ON bridge_tasks (context_id, owner, agent, updated_at, id, state);

CREATE TABLE bridge_events (
    task_id TEXT NOT NULL,
    seq BIGINT NOT NULL,
    kind TEXT NOT NULL,
    size BIGINT NOT NULL,
    in_history INTEGER NOT NULL,
    body {bytes} NOT NULL,
    PRIMARY KEY (task_id, seq)
);
CREATE INDEX bridge_events_in_history ON bridge_events (task_id, seq) WHERE in_history = 1;

CREATE TABLE bridge_retries (
    key {bytes} PRIMARY KEY,
    task_id TEXT NOT NULL,
    expires_at BIGINT NOT NULL
) {clustered};
CREATE INDEX bridge_retries_by_expiry ON bridge_retries (expires_at);

CREATE TABLE bridge_lanes (
    name TEXT PRIMARY KEY,
    phase TEXT NOT NULL,
    since BIGINT NOT NULL,
    round BIGINT NOT NULL DEFAULT 0,
    waiting BIGINT NOT NULL DEFAULT 0,
    holder TEXT,
    lease TEXT,
    step BIGINT NOT NULL DEFAULT 0,
    task_id TEXT,
    owner TEXT,
    ticket {bytes},
    token {bytes},
    note {bytes},
    memory {bytes}
);

CREATE TABLE bridge_queue (
    task_id TEXT PRIMARY KEY,
    lane TEXT NOT NULL,
    owner TEXT NOT NULL,
    round BIGINT NOT NULL,
    place BIGINT NOT NULL,
    ticket {bytes} NOT NULL,
    token {bytes}
);
CREATE INDEX bridge_queue_in_order ON bridge_queue (lane, round, place);
CREATE INDEX bridge_queue_by_owner ON bridge_queue (owner, lane, round);

CREATE TABLE bridge_webhooks (
    task_id TEXT NOT NULL,
    id TEXT NOT NULL,
    dialect TEXT NOT NULL,
    config {bytes} NOT NULL,
    trace TEXT NOT NULL,
    delivered_seq BIGINT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    due_at BIGINT,
    holder TEXT,
    PRIMARY KEY (task_id, id)
);
CREATE INDEX bridge_webhooks_due ON bridge_webhooks (holder, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE bridge_provisions (
    project TEXT NOT NULL,
    slug TEXT NOT NULL,
    owner TEXT NOT NULL,
    used_at BIGINT NOT NULL,
    checked_at BIGINT NOT NULL,
    locked_until BIGINT NOT NULL,
    PRIMARY KEY (project, slug)
);

CREATE TABLE bridge_replicas (id TEXT PRIMARY KEY, expires_at BIGINT NOT NULL);

CREATE TABLE bridge_settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)
"""

# `updated_at` is the Unix time that callers see. `updated_at + clock_offset` is that moment in store time.
# `bridge_live_marker` is described in `restore.py`.
_FORMAT_2 = """
ALTER TABLE bridge_tasks ADD COLUMN clock_offset BIGINT NOT NULL DEFAULT 0;

CREATE TABLE bridge_clock (
    id INTEGER PRIMARY KEY,
    store_time BIGINT NOT NULL,
    wall_time BIGINT NOT NULL,
    boot_id TEXT,
    uptime BIGINT NOT NULL
);
INSERT INTO bridge_clock VALUES (1, 0, 0, NULL, 0);

CREATE TABLE bridge_live_marker (id INTEGER PRIMARY KEY);
INSERT INTO bridge_live_marker VALUES (1)
"""

# `status_reason` is the reason of the outage that the queued task's status reports, or empty.
_FORMAT_3 = """
ALTER TABLE bridge_lanes ADD COLUMN outage {bytes};

ALTER TABLE bridge_queue ADD COLUMN queued_at BIGINT NOT NULL DEFAULT 0;
ALTER TABLE bridge_queue ADD COLUMN status_reason TEXT NOT NULL DEFAULT '';
CREATE INDEX bridge_queue_by_status ON bridge_queue (lane, status_reason, queued_at);

CREATE TABLE bridge_suspended_turns (
    task_id TEXT PRIMARY KEY,
    lane TEXT NOT NULL,
    round BIGINT NOT NULL,
    suspended_at BIGINT NOT NULL,
    ticket {bytes} NOT NULL,
    token {bytes}
);
CREATE INDEX bridge_suspended_turns_in_order ON bridge_suspended_turns (round, task_id);
CREATE INDEX bridge_suspended_turns_by_age ON bridge_suspended_turns (suspended_at)
"""

# Prefixes slot keys with their backend's name. Until now a database had one backend, and only the keys of the
# `claude` service start with a parenthesis. Finished tasks keep their keys: rewriting millions of rows would
# delay the first start.
_PREFIXED_KEY = "CASE substr({0}, 1, 1) WHEN '(' THEN 'claude:' ELSE 'hub:' END || {0}"
_FORMAT_4 = f"""
UPDATE bridge_lanes SET name = {_PREFIXED_KEY.format("name")};
UPDATE bridge_queue SET lane = {_PREFIXED_KEY.format("lane")};
UPDATE bridge_suspended_turns SET lane = {_PREFIXED_KEY.format("lane")};
UPDATE bridge_tasks SET lane = {_PREFIXED_KEY.format("lane")}
    WHERE state IN ('TASK_STATE_SUBMITTED', 'TASK_STATE_WORKING', 'TASK_STATE_INPUT_REQUIRED')
"""

# Pools. `rows.py` describes the new columns of `bridge_lanes`, and `queue.py` those of `bridge_queue`.
_FORMAT_5 = """
ALTER TABLE bridge_lanes ADD COLUMN lock_group TEXT;
ALTER TABLE bridge_lanes ADD COLUMN members {bytes};
ALTER TABLE bridge_lanes ADD COLUMN last_position BIGINT NOT NULL DEFAULT 0;
ALTER TABLE bridge_lanes ADD COLUMN last_pool TEXT;
ALTER TABLE bridge_lanes ADD COLUMN skipped_until BIGINT NOT NULL DEFAULT 0;
ALTER TABLE bridge_lanes ADD COLUMN is_active INTEGER NOT NULL DEFAULT 0;
UPDATE bridge_lanes SET is_active = 1,
    last_position = (SELECT coalesce(max(place), 0) FROM bridge_queue WHERE lane = name)
    WHERE phase <> 'free' OR waiting > 0;
CREATE INDEX bridge_lanes_active ON bridge_lanes (is_active) WHERE is_active = 1;
CREATE INDEX bridge_lanes_by_group ON bridge_lanes (lock_group) WHERE lock_group IS NOT NULL;

ALTER TABLE bridge_queue ADD COLUMN target TEXT NOT NULL DEFAULT '';
ALTER TABLE bridge_queue ADD COLUMN context_key {bytes};
DROP INDEX bridge_queue_in_order;
DROP INDEX bridge_queue_by_status;
UPDATE bridge_queue SET target = lane;
CREATE INDEX bridge_queue_in_order ON bridge_queue (target, lane, round, place);
CREATE INDEX bridge_queue_by_status ON bridge_queue (target, status_reason, queued_at);
CREATE INDEX bridge_queue_by_context ON bridge_queue (context_key) WHERE context_key IS NOT NULL;

CREATE TABLE bridge_contexts (
    key {bytes} PRIMARY KEY,
    slot TEXT NOT NULL,
    bound_at BIGINT NOT NULL,
    used_at BIGINT NOT NULL
) {clustered};
CREATE INDEX bridge_contexts_by_use ON bridge_contexts (used_at)
"""

# The admin service. A task that succeeds never enters `bridge_tasks_by_state`.
# `bridge_usage.started_at` is a Unix time.
_FORMAT_6 = """
ALTER TABLE bridge_lanes ADD COLUMN paused_at BIGINT NOT NULL DEFAULT 0;

CREATE INDEX bridge_tasks_by_state ON bridge_tasks (state, id, owner, agent, updated_at)
    WHERE state NOT IN ('TASK_STATE_SUBMITTED', 'TASK_STATE_WORKING', 'TASK_STATE_COMPLETED');

CREATE TABLE bridge_webhook_failures (
    task_id TEXT NOT NULL,
    webhook_id TEXT NOT NULL,
    seq BIGINT NOT NULL,
    previous_seq BIGINT NOT NULL,
    host TEXT NOT NULL,
    attempt_count BIGINT NOT NULL,
    recent_attempts TEXT NOT NULL,
    first_failed_at BIGINT NOT NULL,
    last_failed_at BIGINT NOT NULL,
    is_dropped INTEGER NOT NULL,
    PRIMARY KEY (task_id, webhook_id, seq)
) {clustered};
CREATE INDEX bridge_webhook_failures_by_time
    ON bridge_webhook_failures (is_dropped, last_failed_at, task_id, webhook_id, seq);

CREATE TABLE bridge_usage (
    scope TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    name TEXT NOT NULL,
    created BIGINT NOT NULL,
    completed BIGINT NOT NULL,
    failed BIGINT NOT NULL,
    canceled BIGINT NOT NULL,
    started_turns BIGINT NOT NULL,
    wait_ms BIGINT NOT NULL,
    matched_answers BIGINT NOT NULL,
    tagged_answers BIGINT NOT NULL,
    PRIMARY KEY (scope, started_at, name)
) {clustered};

CREATE TABLE bridge_admin_sessions (
    digest {bytes} PRIMARY KEY,
    expires_at BIGINT NOT NULL,
    session {bytes} NOT NULL
)
"""

# Local agents. `is_allowed` is NULL until an operator decides. `day` counts UTC days since 1970.
_FORMAT_7 = """
CREATE TABLE bridge_approvals (
    id TEXT PRIMARY KEY,
    task_id TEXT NOT NULL,
    tool_kind TEXT NOT NULL,
    tool_call {bytes} NOT NULL,
    requested_at BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    is_allowed INTEGER
);

CREATE TABLE bridge_agent_hosts (
    id TEXT PRIMARY KEY,
    replica TEXT NOT NULL,
    process_counts TEXT NOT NULL,
    seen_at BIGINT NOT NULL
);

CREATE TABLE bridge_erased_conversations (id TEXT PRIMARY KEY, erased_at BIGINT NOT NULL) {clustered};

CREATE TABLE bridge_daily_costs (
    day BIGINT NOT NULL,
    agent TEXT NOT NULL,
    owner TEXT NOT NULL,
    host_id TEXT NOT NULL,
    cost TEXT NOT NULL,
    PRIMARY KEY (day, agent, owner, host_id)
) {clustered};

ALTER TABLE bridge_usage ADD COLUMN input_tokens BIGINT NOT NULL DEFAULT 0;
ALTER TABLE bridge_usage ADD COLUMN output_tokens BIGINT NOT NULL DEFAULT 0;
ALTER TABLE bridge_usage ADD COLUMN cost_micro_usd BIGINT NOT NULL DEFAULT 0
"""

MIGRATIONS = [_FORMAT_1, _FORMAT_2, _FORMAT_3, _FORMAT_4, _FORMAT_5, _FORMAT_6, _FORMAT_7]


def read_format_version(txn: Transaction) -> int:
    stored_version: int = max(
        (version for (version,) in txn.fetch_all("SELECT version FROM bridge_schema")), default=0
    )
    if stored_version > len(MIGRATIONS):
        raise StoreError(
            f"state.database was written by a newer release (format {stored_version}; "
            f"this release reads up to {len(MIGRATIONS)}). Upgrade the bridge, or restore a backup"
        )
    return stored_version


def lock_format_version(txn: Transaction) -> int:
    """Return the stored format, or 0 for a new database. It cannot change until `txn` ends."""
    txn.acquire_lock(LOCK_NAME)
    txn.execute("CREATE TABLE IF NOT EXISTS bridge_schema (version INTEGER PRIMARY KEY)")
    return read_format_version(txn)


def apply_migrations(txn: Transaction, placeholders: dict[str, str]) -> None:
    stored_version = lock_format_version(txn)
    for version, script in enumerate(MIGRATIONS[stored_version:], start=stored_version + 1):
        for statement in script.format_map(placeholders).split(";"):
            txn.execute(statement)
        txn.execute("INSERT INTO bridge_schema VALUES (?)", version)
