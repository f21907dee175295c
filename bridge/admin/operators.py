"""An authenticated operator, and its roles."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

from msgspec import Struct
from twisted.logger import Logger

from bridge.admin.errors import Forbidden

# Unlike txaio's loggers, it ignores `logging.level`, which must not suppress these records.
_audit_log = Logger(__name__)


class Role(StrEnum):
    """Each role includes `VIEWER`. Neither of the other two includes the other."""

    VIEWER = "viewer"
    OPERATOR = "operator"
    CONTENT_READER = "content-reader"


class Operator(Struct, frozen=True):
    # For the audit log: `cli:<OS user>`, `link:<OS user>` or `oidc:<issuer>#<subject>`.
    id: str
    name: str
    roles: frozenset[Role]

    def has_role(self, role: Role) -> bool:
        return role in self.roles or (role is Role.VIEWER and bool(self.roles))

    def require_role(self, role: Role, action: str, **fields: object) -> None:
        if not self.has_role(role):
            self.write_audit_log(action, "denied", **fields)
            raise Forbidden(f"{action} requires the role {role}")

    @contextmanager
    def audit_action(self, role: Role, action: str, **fields: Any) -> Iterator[dict[str, Any]]:
        """Yield the record's fields. It is written after a failure too, since the action may be partial."""
        self.require_role(role, action, **fields)
        outcome = "failed"
        try:
            yield fields
            outcome = "ok"
        finally:
            self.write_audit_log(action, outcome, **fields)

    def write_audit_log(self, action: str, outcome: str = "ok", **fields: object) -> None:
        _audit_log.info("audit", who=self.id, action=f"admin.{action}", outcome=outcome, **fields)
