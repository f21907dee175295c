"""The errors that operators see. Each has its HTTP status."""

from http import HTTPStatus


class AdminError(Exception):
    status = HTTPStatus.BAD_REQUEST

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class NotAuthenticated(AdminError):
    status = HTTPStatus.UNAUTHORIZED


class Forbidden(AdminError):
    status = HTTPStatus.FORBIDDEN


class NotFound(AdminError):
    status = HTTPStatus.NOT_FOUND


class Conflict(AdminError):
    status = HTTPStatus.CONFLICT


class IssuerUnavailable(AdminError):
    status = HTTPStatus.BAD_GATEWAY
