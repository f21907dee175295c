from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from bridge.auth.credentials import Credentials
from bridge.config.snapshot import Auth, Bridge, Snapshot, Tls

CLIENT_ADDRESS = "192.0.2.1"


def build_snapshot(*, sections=None, **auth):
    return Snapshot(auth=Auth(**auth), **sections or {})


def build_credentials(*, key="", bearer="", peer=CLIENT_ADDRESS, **fields):
    authorization = f"Bearer {bearer}".encode() if bearer else b""
    return Credentials(peer, authorization, key.encode(), **fields)


def start_coroutine(coroutine):
    """Start `coroutine` and return a list to which its result or exception is appended."""
    outcome = []
    Deferred.fromCoroutine(coroutine).addBoth(
        lambda result: outcome.append(result.value if isinstance(result, Failure) else result)
    )
    return outcome


def get_auth_result(authenticator, snapshot, **credential_fields):
    """Authenticate and return the caller's id, or the HTTP status of the error."""
    [outcome] = start_coroutine(authenticator.authenticate(snapshot, build_credentials(**credential_fields)))
    return outcome.http_status if isinstance(outcome, Exception) else outcome.id


MUTUAL_TLS = {"bridge": Bridge(tls=Tls("cert", "key", "ca"))}
