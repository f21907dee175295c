"""Each authentication scheme: the server's CPU time for GetTask, and for a whole task."""

from functools import partial

from tests.bench.calls import get_answer
from tests.bench.environment import API_KEY, BRIDGE
from tests.bench.load import repeat_calls_after_warm_up
from tests.bench.programs.hub import AGENTS
from tests.bench.row import Row
from tests.bench.wide.sizes import format_cost
from tests.bench.wire import expect
from tests.support.certificates import CertificateAuthority
from tests.support.issuer import AUDIENCE, LocalIssuer


def _build_bearer_header(token):
    return {"Authorization": f"Bearer {token}"}


def _list_schemes(environment, hub):
    """Yields a name, the bridge's settings, the caller's headers and its TLS context."""
    key = {"X-API-Key": API_KEY}
    yield "none", {"auth": {"scheme": "none"}}, {}, None
    yield "apiKey", {}, key, None
    yield "bearer", {"auth": {"scheme": "bearer", "api_key": API_KEY}}, _build_bearer_header(API_KEY), None
    for scheme, token in (("hubUAT", "access_token"), ("hubJWT", "jwt"), ("hubBearer", "jwt")):
        yield scheme, {"auth": {"scheme": scheme}}, _build_bearer_header(hub[token]), None
    issuer = environment.enter_context(LocalIssuer(algorithm="RS256"))
    oidc = {"auth": {"oidc": {"issuer": issuer.url, "audience": AUDIENCE}}}
    yield "OIDC", oidc, _build_bearer_header(issuer.issue_token()), None
    authority = CertificateAuthority(environment.create_directory())
    tls = authority.issue_certificate()._asdict()
    yield "apiKey over TLS", {"bridge": {"tls": tls}}, key, authority.create_client_context()
    mutual = {"bridge": {"tls": tls | {"client_ca": authority.cert}}, "auth": {}}
    yield (
        "client certificate",
        mutual,
        {},
        authority.create_client_context(authority.issue_certificate("caller")),
    )


async def _check_stored_task(caller, task):
    stored = await caller.call_method("GetTask", {"id": task["id"]})
    expect(get_answer(stored) == get_answer(task), stored)


async def measure_authentication(environment, implementation, seconds):
    hub, figures = await environment.start_hub(), {}
    for name, sections, headers, tls in _list_schemes(environment, hub):
        server = await environment.start_bridge(hub, **sections)
        callers = [server.create_caller(agent, headers, tls) for agent in AGENTS]
        tasks = await repeat_calls_after_warm_up(
            [caller.check_echo for caller in callers], seconds / 4, server
        )
        gets = [partial(_check_stored_task, caller, await caller.check_echo()) for caller in callers]
        figures |= format_cost(f"{name}, task", tasks)
        figures |= format_cost(f"{name}, get", await repeat_calls_after_warm_up(gets, seconds / 4, server))
        server.stop()
    return figures


AUTHENTICATION = Row(
    "authentication",
    "Each authentication scheme, 32 callers on open connections",
    measure_authentication,
    (BRIDGE,),
)
