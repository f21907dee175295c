"""Prepares a released format's fixture for the current bridge, and checks its stored JSON."""

import json
import uuid
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
from msgspec.structs import replace

from bridge.backends.hub.replies.state import HubSlotState, TurnCheckpoint
from bridge.protocol.model import ArtifactUpdate, Message, PushConfig, StatusUpdate, Task
from bridge.store import schema, webhooks
from bridge.store.cipher import SecretCipher, parse_key
from bridge.store.opening import create_engine
from bridge.store.transaction import Transaction
from bridge.store.turn_request import TurnRequest
from tests.support.fixture_database import KEY_PATH
from tests.support.reactor import reactor
from tests.support.waiting import wait_until

CIPHER = SecretCipher(parse_key(KEY_PATH.read_text(), KEY_PATH.name))
STORED_TYPES = {
    "SELECT note FROM bridge_lanes": TurnCheckpoint,
    "SELECT memory FROM bridge_lanes": HubSlotState,
    "SELECT ticket FROM bridge_lanes": TurnRequest,
    "SELECT ticket FROM bridge_queue": TurnRequest,
    "SELECT body FROM bridge_events WHERE kind = 'task'": Task,
    "SELECT body FROM bridge_events WHERE kind = 'message'": Message,
    "SELECT body FROM bridge_events WHERE kind = 'statusUpdate'": StatusUpdate,
    "SELECT body FROM bridge_events WHERE kind = 'artifactUpdate'": ArtifactUpdate,
}


def run_in_database(database, function, *args):
    with closing(create_engine(database)) as engine, closing(engine.connect()) as connection:
        return function(Transaction(connection, 0, ""), engine, *args)


def read_stored_documents(txn, engine, optional_types):
    """Return each JSON document in the migrated database with the type that decodes it."""
    schema.apply_migrations(txn, engine.schema_placeholders)
    documents = []
    for query, stored_type in STORED_TYPES.items():
        values = [value for (value,) in txn.fetch_all(query) if value is not None]
        assert values or stored_type in optional_types, query
        documents += [(value, stored_type) for value in values]
    for task_id, ciphertext in txn.fetch_all("SELECT task_id, config FROM bridge_webhooks"):
        fields = json.loads(CIPHER.decrypt(ciphertext, f"webhook {task_id}"))
        credential = fields.pop("caller_credential", "")
        assert webhooks.decrypt_caller_credential(CIPHER, task_id, ciphertext) == credential
        documents.append((json.dumps(fields), PushConfig))
    return documents


def find_lost_fields(stored, decoded, path="$"):
    """Return the paths in `stored` whose values are missing or different in `decoded`."""
    if isinstance(stored, dict) and isinstance(decoded, dict):
        pairs = [(key, value, decoded.get(key, "missing")) for key, value in stored.items()]
    elif isinstance(stored, list) and isinstance(decoded, list) and len(stored) <= len(decoded):
        pairs = [(index, value, decoded[index]) for index, value in enumerate(stored)]
    else:
        return [] if stored == decoded else [path]
    return [lost for key, *values in pairs for lost in find_lost_fields(*values, f"{path}.{key}")]


def assert_documents_are_decoded(database, optional_types=()):
    for document, stored_type in run_in_database(database, read_stored_documents, optional_types):
        encoded = msgspec.json.encode(msgspec.json.decode(document, type=stored_type))
        assert find_lost_fields(json.loads(document), json.loads(encoded)) == [], stored_type


def redirect_webhooks(txn, engine, url):
    for task_id, ciphertext in txn.fetch_all("SELECT task_id, config FROM bridge_webhooks"):
        config = webhooks.encrypt_config(
            CIPHER,
            replace(webhooks.decrypt_config(CIPHER, task_id, ciphertext), url=url),
            webhooks.decrypt_caller_credential(CIPHER, task_id, ciphertext),
        )
        txn.execute("UPDATE bridge_webhooks SET config = ? WHERE task_id = ?", config, task_id)


def restore_agents(simulated_hub, stored_fixture, wall_clock):
    """Load the fixture's time, agents and messages into the Hub. Return the agents by slug."""
    hub = simulated_hub.hub
    hub.clock = hub.accounts._clock = SimpleNamespace(seconds=wall_clock.seconds, callLater=reactor.callLater)
    # The seeded generator would repeat the ids of the stored messages.
    hub.generate_id = lambda: str(uuid.uuid4())
    agents = {}
    for slug, record in stored_fixture["agents"].items():
        with patch.object(hub, "generate_id", return_value=record["id"]):
            agent = hub.add_agent(simulated_hub.project, slug, phase=record["phase"], labels=record["labels"])
        agent.activity = record["activity"]
        for row in record["messages"]:
            agent.history.add_row(row, row["recipientId"] if row["senderId"] == agent.id else row["senderId"])
        agents[slug] = agent
    return agents


def wait_for_delivery(receiver, task_id, text):
    wait_until(
        lambda: any(task_id.encode() in body and text.encode() in body for *_, body in receiver.posts), 30
    )
