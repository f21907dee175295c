"""Runs the bridge on loopback with `TckBackend`, and prints the URL to pass to the TCK."""

import argparse
import signal
import tempfile
import time
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from tests.support.reactor import call_in_reactor, reactor  # isort: skip  Klein must not install a reactor first

from bridge.app.application import Application
from bridge.config.live import LiveConfig
from bridge.config.snapshot import Auth, Bridge, Cards, Extension, Push, State, Timeouts
from bridge.server.http import SingleAgent
from bridge.tasks.backend_registry import BackendRegistry
from tests.support.core import AGENT, SNAPSHOT
from tests.tck.backend import TckBackend


@contextmanager
def run_tck_server(directory, *, at_root=False, pure_v1=False, require=(), always_ask=False):
    """Disable authentication and deduplication: the TCK sends no credential or tenant, and reuses ids."""
    bridge = Bridge(
        listen_address="127.0.0.1:0", grpc_listen_address="127.0.0.1:0", grpc_default_agent=str(AGENT)
    )
    snapshot = replace(
        SNAPSHOT,
        bridge=bridge,
        auth=Auth(scheme="none", allow_none=True),
        cards=Cards(pure_v1=pure_v1, extensions=tuple(Extension(uri=uri, required=True) for uri in require)),
        state=State(database=f"{directory}/state.db"),
        timeouts=Timeouts(retry_window=0),
        push=Push(allow_networks=("127.0.0.1/32",)),
    )
    application = call_in_reactor(Application(reactor, LiveConfig(snapshot)).__aenter__)
    try:
        call_in_reactor(application.start_backends, BackendRegistry([TckBackend(always_ask)]))
        call_in_reactor(
            application.start_serving,
            single_agent=SingleAgent(AGENT) if at_root else None,
        )
        bound = replace(
            bridge, external_url=application.url, grpc_external_address=f"127.0.0.1:{application.grpc_port}"
        )
        call_in_reactor(application.config.set_snapshot, replace(snapshot, bridge=bound))
        yield (
            f"{application.url}/a2a/jsonrpc"
            if at_root
            else f"{application.url}/projects/{AGENT.project}/agents/{AGENT.slug}"
        )
    finally:
        call_in_reactor(application.__aexit__, None, None, None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at-root", action="store_true", help="serve one agent, with its card at the root")
    parser.add_argument("--pure-v1", action="store_true", help="set cards.pure_v1")
    parser.add_argument("--require", action="append", default=[], metavar="URI", help="require an extension")
    parser.add_argument("--always-ask", action="store_true", help="leave every task waiting for input")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory() as directory,
        run_tck_server(directory, **vars(parser.parse_args())) as url,
    ):
        print(url, flush=True)
        with suppress(KeyboardInterrupt):
            while True:
                time.sleep(1)


if __name__ == "__main__":
    main()
