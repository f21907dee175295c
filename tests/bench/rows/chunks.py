"""The delay from a local agent's write of a text chunk to the client. The chunk has its monotonic time."""

import asyncio
import statistics
import time

import yaml

from tests.bench.calls import build_message, decode_result, encode_request
from tests.bench.environment import API_KEY, BRIDGE, COMMAND
from tests.bench.load import MS, get_percentile
from tests.bench.row import Row, Target, make_measure_getter
from tests.bench.wire import expect
from tests.support.local_agents import build_scripted_agent
from tests.support.sockets import reserve_port

CHUNKS_PER_SECOND = 50
MEDIAN = "median delay, 1 stream (ms)"


async def _stream_chunks(server, context_id, chunk_count):
    """Return each chunk's delay, in seconds."""
    message = build_message(f"stamp {chunk_count} {1 / CHUNKS_PER_SECOND}", contextId=context_id)
    response = await server.create_connection().start_request(
        "POST", "/projects/local/agents/helper", encode_request("SendStreamingMessage", {"message": message})
    )
    delays, unparsed = [], b""
    while not response.ended.done():
        await response.wait_for_data()
        received_at = time.monotonic()
        *lines, unparsed = b"".join([unparsed, *response.chunks]).split(b"\n")
        response.chunks.clear()
        for event in (decode_result(line[5:]) for line in lines if line.startswith(b"data:")):
            status = event.get("statusUpdate", {}).get("status", {})
            if status.get("state") == "TASK_STATE_WORKING" and "message" in status:
                delays += [
                    received_at - float(stamp) for stamp in status["message"]["parts"][0]["text"].split()
                ]
    expect(len(delays) == chunk_count, f"{len(delays)} of {chunk_count} chunks")
    return delays


async def _measure_delays(server, stream_count, chunk_count):
    streams = [_stream_chunks(server, f"context-{index}", chunk_count) for index in range(stream_count)]
    return [delay for delays in await asyncio.gather(*streams) for delay in delays]


async def measure_chunk_delay(environment, _implementation, seconds):
    directory, port, figures = environment.create_directory(), reserve_port(), {}
    settings = {
        "bridge": {"listen_address": f"127.0.0.1:{port}"},
        "auth": {"scheme": "apiKey", "api_key": API_KEY},
        "state": {"database": str(directory / "state.db")},
        "local_agents": [build_scripted_agent()],
    }
    (directory / "bridge.yaml").write_text(yaml.safe_dump(settings))
    server = await environment.start_server([COMMAND, "--config", "bridge.yaml"], directory, port)
    environment.callback(server.terminate)  # a killed bridge would leave its agent host running
    await _measure_delays(server, 4, 10)  # starts the agents' processes
    for stream_count, label in ((1, "1 stream"), (4, "4 streams")):
        cpu_seconds = server.get_cpu_seconds()
        delays = await _measure_delays(server, stream_count, int(2 * seconds * CHUNKS_PER_SECOND))
        figures[f"median delay, {label} (ms)"] = statistics.median(delays) * MS
        figures[f"p99 delay, {label} (ms)"] = get_percentile(delays, 0.99) * MS
        cpu_seconds = server.get_cpu_seconds() - cpu_seconds
        figures[f"bridge's CPU for a chunk, {label} (ms)"] = cpu_seconds / len(delays) * MS
    return figures


CHUNKS = Row(
    "chunk-delay",
    f"Delay from a local agent's text chunk to the client, at {CHUNKS_PER_SECOND} chunks a second",
    measure_chunk_delay,
    (BRIDGE,),
    (Target("Median delay (ms)", make_measure_getter(MEDIAN), at_most=5),),
)
