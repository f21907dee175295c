"""Publish from a host on the real go-plugin library to the bridge's plugin port."""

from tests.bench.load import US
from tests.bench.row import Row
from tests.support.go_host import GoHost
from tests.support.sockets import reserve_port

TOPIC = "scion.project.bench.user.someone.messages"
# Bytes of text, and calls for each of --seconds.
SIZES = {200: 1000, 640_000: 50}


async def measure_publish(environment, protocol, seconds):
    """The host raises on an error, which is all that Publish can answer. No task awaits these messages."""
    address = f"127.0.0.1:{reserve_port()}"
    server, figures = (
        await environment.start_bridge(await environment.start_hub(), plugin={"listen_address": address}),
        {},
    )
    await server.wait_until(lambda: "Serving A2A" in server.read_log())
    hub = environment.enter_context(GoHost()).dial_plugin(address, protocol)
    hub("info")
    for size, rate in SIZES.items():
        message = {
            "Sender": "agent:a",
            "SenderID": "a",
            "RecipientID": "u",
            "Type": "instruction",
            "Msg": "x" * size,
        }
        count, cpu_before = int(rate * seconds), server.get_cpu_seconds()
        elapsed = hub("publish", topic=TOPIC, message=message, count=count)
        figures[f"{size:,} bytes: round trip (us)"] = elapsed / count * US
        figures[f"{size:,} bytes: CPU (us)"] = (server.get_cpu_seconds() - cpu_before) / count * US
    return figures


PUBLISH = Row(
    "plugin", "Publish on each plugin protocol, one call at a time", measure_publish, ("netrpc", "grpc")
)
