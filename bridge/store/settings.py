"""Named values that all replicas share."""

from bridge.store.transaction import Transaction

# The payload is the setting's name.
CHANGED = "setting"
LOCK_NAME = "settings"


def get_setting(txn: Transaction, name: str) -> str | None:
    row = txn.fetch_one("SELECT value FROM bridge_settings WHERE name = ?", name)
    return row[0] if row else None


def set_setting(txn: Transaction, name: str, value: str) -> None:
    txn.acquire_lock(LOCK_NAME)
    txn.execute(
        "INSERT INTO bridge_settings VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value",
        name,
        value,
    )
    txn.notify_all(CHANGED, name)
