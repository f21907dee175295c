"""A minimal plugin for a host to launch: `python -m ... netrpc|grpc`."""

import asyncio
import sys

import uvloop
from twisted.internet import asyncioreactor, defer, task

from plugin_rpc import launch
from tests.support.recording_broker import RecordingBroker


async def main(reactor, protocol):
    assert launch.is_launched_by_host()
    finished = defer.Deferred()
    port = await launch.serve_launched_plugin(
        reactor, RecordingBroker(), lambda: finished.callback(None), protocol
    )
    await finished
    await port.stop()


if __name__ == "__main__":
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    asyncioreactor.install(loop)
    task.react(main, sys.argv[1:])
