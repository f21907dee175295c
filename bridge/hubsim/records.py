"""Value types and error constructors shared by the simulator's modules."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

Json = dict[str, Any]


@dataclass(slots=True, eq=False)
class User:
    id: str
    email: str
    name: str
    role: str
    suspended: bool = False

    def to_json(self) -> Json:
        return {"id": self.id, "email": self.email, "displayName": self.name, "role": self.role}


@dataclass(slots=True, eq=False)
class Project:
    id: str
    slug: str
    members: set[str] | None  # user ids; None means all users
    max_turns: int = 0  # the default for new agents

    def to_json(self) -> Json:
        return {"id": self.id, "slug": self.slug, "name": self.slug}


class Response(NamedTuple):
    """`body` is JSON, plain text, bytes, a `MessageStream`, or None when empty."""

    status: int
    headers: Mapping[str, str]
    body: Any


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        self.response = Response(status, {}, {"error": {"code": code, "message": message}})


def build_not_found_error(resource_name: str) -> ApiError:
    return ApiError(404, "not_found", f"{resource_name} not found")


def build_forbidden_error(reason: str) -> ApiError:
    return ApiError(403, "forbidden", reason)


def build_validation_error(reason: str) -> ApiError:
    return ApiError(400, "validation_error", reason)


def format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
