"""Stores a turn's first checkpoint in the transaction that claims it, which saves a commit before the send.

A resumed turn with a checkpoint is never sent. So if this replica claims a turn and then does not start it,
because it is stopping or the commit's acknowledgement was lost, it must clear that checkpoint.
"""

from collections.abc import Container

import msgspec
from msgspec.structs import replace
from txaio.tx import make_logger

from bridge.protocol.caller import Caller
from bridge.store import dispatch, rows, slots
from bridge.store.cipher import DecryptionError, SecretCipher
from bridge.store.database import Database
from bridge.store.dispatch import Claim
from bridge.store.rows import Phase, RowRequest, Slot
from bridge.store.transaction import Transaction
from bridge.tasks.backend_registry import BackendRegistry

log = make_logger()

_encode_json = msgspec.json.Encoder().encode


def get_token_context(task_id: str) -> str:
    return f"token {task_id}"


def restore_caller(cipher: SecretCipher, claim: Claim) -> Caller:
    """Return the turn's caller with its forwarded token. Raises `DecryptionError`."""
    turn_request = claim.turn_request
    if claim.slot.token is None:
        return turn_request.caller
    token = cipher.decrypt(claim.slot.token, get_token_context(turn_request.task_id))
    return replace(turn_request.caller, forwarded_token=token.decode())


class ClaimPreparer:
    def __init__(self, db: Database, cipher: SecretCipher, backends: BackendRegistry) -> None:
        self._cipher = cipher
        self._backends = backends
        self._is_stopped = False
        # By lease: the claims that have a checkpoint and no started turn. Only the writer's thread adds one.
        self._unstarted_claims: dict[str, Claim] = {}
        db.add_precommit_listener(dispatch.CLAIMED, self._prepare_claims)
        # A cancel can commit before its claim is delivered: in a bisected batch, or on another replica.
        db.add_batch_listener(slots.CANCELED, self._cancel_claims)
        db.add_listener(slots.CANCELED, lambda lease: self._cancel_claims([lease]))

    @property
    def has_unstarted_claims(self) -> bool:
        return bool(self._unstarted_claims)

    def stop(self) -> None:
        self._is_stopped = True

    def remove_claim(self, lease: str) -> None:
        """Call before the turn of `lease` starts, or once no slot has that lease."""
        self._unstarted_claims.pop(lease, None)

    def _cancel_claims(self, leases: list[str]) -> None:
        for lease in leases:
            if claim := self._unstarted_claims.get(lease):
                claim.slot.phase = Phase.CANCELED

    # The methods below run in write transactions.

    def list_stale_leases(self, stored_leases: Container[str]) -> list[str]:
        """Return the leases whose claim was rolled back or replaced."""
        return [lease for lease in list(self._unstarted_claims) if lease not in stored_leases]

    def clear_checkpoint(self, txn: Transaction, slot: Slot) -> None:
        """Call if the turn of `slot.lease` will not start under that lease."""
        if slot.lease in self._unstarted_claims:
            slot.checkpoint = None
            rows.save_slot(txn, slot)

    def clear_all_checkpoints(self, txn: Transaction) -> None:
        """Call after `stop`."""
        slot_keys = [claim.slot.key for claim in list(self._unstarted_claims.values())]
        rows.load_rows(txn, RowRequest(slot_keys))
        for slot in [rows.get_slot(txn, key) for key in slot_keys]:  # all locks precede the first change
            self.clear_checkpoint(txn, slot)

    def _prepare_claims(self, txn: Transaction, claims: list[Claim]) -> None:
        if self._is_stopped:
            return
        for claim in claims:
            slot = rows.get_slot(txn, claim.slot.key)
            # A later query of the batch can have canceled the turn.
            if claim.is_resumed or slot.lease != claim.slot.lease or slot.phase != Phase.RUNNING:
                continue
            try:
                prepared = self._backends.prepare_turn(claim, restore_caller(self._cipher, claim))
                if prepared is None:
                    continue
                slot.checkpoint = claim.slot.checkpoint = _encode_json(prepared.checkpoint)
            except DecryptionError:
                continue  # reported when the turn starts
            except Exception:
                log.failure("Could not prepare a turn", task_id=claim.turn_request.task_id)
                continue
            assert slot.lease is not None
            claim.prepared, self._unstarted_claims[slot.lease] = prepared, claim
            rows.save_slot(txn, slot)
