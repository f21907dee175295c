"""Mixed traffic at a fixed, modest rate, to show that memory, descriptors and the database stay flat."""

import asyncio
import statistics
import time
from collections import Counter
from functools import partial

from tests.bench.calls import expect_echo, get_answer, make_unique_text, read_first_event
from tests.bench.environment import Environment
from tests.bench.load import MB
from tests.bench.programs.hub import AGENTS, SPARE_AGENTS
from tests.bench.webhooks import ALLOW_LOOPBACK, Receiver
from tests.bench.wire import WrongAnswer, expect

JOBS_PER_SECOND = 16
JOB_TIMEOUT = 60
SAMPLE_INTERVAL = 15
RETENTION = "2m"
# Until then the retention, the ten minutes of safe retries and SQLite's page cache are still filling.
WARM_UP_SECONDS = 15 * 60
# Growth per hour, as a share of the mean, that still counts as flat.
MAX_HOURLY_GROWTH = 0.05
# After a cancel the agent's slot drains for several seconds, so cancels are rare.
ROUNDS_PER_CANCEL = 10


class Traffic:
    """Each job takes a new connection, and checks its answers."""

    def __init__(self, server, receiver):
        self._server, self._receiver = server, receiver
        self.done, self.failed = Counter(), Counter()

    async def run(self, seconds):
        usual = [
            self.send_blocking,
            self.send_streaming,
            self.read_task,
            self.answer_question,
            self.receive_webhook,
            self.disconnect_stream,
            self.fetch_pages,
        ]
        mix = [*usual * ROUNDS_PER_CANCEL, self.cancel_task]
        started = time.monotonic()
        async with asyncio.TaskGroup() as jobs:
            for number in range(int(seconds * JOBS_PER_SECOND)):
                await asyncio.sleep(started + number / JOBS_PER_SECOND - time.monotonic())
                job = mix[number % len(mix)]
                agents = SPARE_AGENTS if job == self.cancel_task else AGENTS
                jobs.create_task(self._run_job(job, agents[number % len(agents)]))

    async def _run_job(self, job, agent):
        caller = self._server.create_caller(agent)
        try:
            await asyncio.wait_for(job(caller), JOB_TIMEOUT)
            self.done[job.__name__] += 1
        except (WrongAnswer, OSError) as error:
            self.failed[job.__name__] += 1
            print(f"{job.__name__} on {agent} failed: {error!r}", flush=True)
        finally:
            caller.connection.close()

    async def send_blocking(self, caller):
        await caller.check_echo(make_unique_text("a long request " * 300))

    async def send_streaming(self, caller):
        await expect_echo(caller.fetch_streamed_answer, make_unique_text("work 0.2"))

    async def read_task(self, caller):
        task = await caller.check_echo()
        stored = await caller.call_method("GetTask", {"id": task["id"]})
        expect(get_answer(stored) == get_answer(task), stored)
        page = await caller.call_method("ListTasks", {"contextId": task["contextId"]})
        expect([each["id"] for each in page["tasks"]] == [task["id"]], page)

    async def answer_question(self, caller):
        task = await caller.send_message(make_unique_text("ask"))
        expect(task["status"]["state"] == "TASK_STATE_INPUT_REQUIRED", task)
        await caller.check_echo(taskId=task["id"])

    async def receive_webhook(self, caller):
        await expect_echo(partial(self._receiver.fetch_answer, caller), make_unique_text())

    async def disconnect_stream(self, caller):
        """Leave a stream open for `_run_job` to disconnect."""
        await read_first_event(await caller.open_stream(make_unique_text("work 0.2")))

    async def fetch_pages(self, caller):
        for path, text in (("/metrics", b"a2a_bridge_"), ("/.well-known/agent-card.json", b"capabilities")):
            page = await caller.connection.send_request("GET", path)
            expect(text in page, page)

    async def cancel_task(self, caller):
        task = await caller.start_task(make_unique_text("work 30"))
        await asyncio.sleep(0.5)
        canceled = await caller.call_method("CancelTask", {"id": task["id"]})
        expect(canceled["status"]["state"] == "TASK_STATE_CANCELED", canceled)


def take_sample(server):
    return {
        "minutes": (time.monotonic() - server.started_at) / 60,
        "memory (MB)": server.get_memory() / MB,
        "descriptors": server.count_descriptors(),
        "database (MB)": sum(file.stat().st_size for file in server.directory.glob("state.db*")) / MB,
    }


def compute_trends(samples):
    """Fit a least-squares line to each figure after the warm-up. `flat` is not evaluated for a short run."""
    long_enough = samples[-1]["minutes"] >= 2 * WARM_UP_SECONDS / 60
    since = min(WARM_UP_SECONDS / 60, samples[-1]["minutes"] / 2)
    settled = [each for each in samples if each["minutes"] >= since]
    hours = [each["minutes"] / 60 for each in settled]
    found = {}
    for name in list(samples[0])[1:]:
        values = [each[name] for each in settled]
        slope = statistics.linear_regression(hours, values).slope
        found[name] = {
            "from minute": round(since),
            "least": min(values),
            "most": max(values),
            "per hour": slope,
            "flat": slope <= MAX_HOURLY_GROWTH * statistics.mean(values)
            if long_enough
            else "too soon to tell",
        }
    return found


def _format_line(figures):
    return "  ".join(
        f"{name} {round(value, 2) if type(value) is float else value}" for name, value in figures.items()
    )


async def run_soak(minutes):
    """Returns the record of the run, and whether it passed."""
    print(
        f"Soak for {minutes:g} min against a simulated Hub: {JOBS_PER_SECOND} jobs/s, retention {RETENTION}"
    )
    with Environment() as environment:
        server = await environment.start_bridge(
            await environment.start_hub(), state={"retention": RETENTION}, push=ALLOW_LOOPBACK
        )
        traffic, samples = Traffic(server, await Receiver().start(environment)), []
        running = asyncio.create_task(traffic.run(minutes * 60))
        while not running.done():
            await asyncio.wait([running], timeout=min(SAMPLE_INTERVAL, minutes * 60 / 8))
            samples.append(take_sample(server))
            print(
                _format_line(samples[-1] | {"done": traffic.done.total(), "failed": traffic.failed.total()}),
                flush=True,
            )
        await running
        errors = [line for line in server.read_log().splitlines() if '"level":"error"' in line]
        print(
            f"Server CPU {server.get_cpu_seconds():.0f} s; {len(errors)} errors logged", *errors[:5], sep="\n"
        )
    found = compute_trends(samples)
    for name, trend in found.items():
        print(f"{name}: {_format_line(trend)}")
    passed = not (traffic.failed or errors) and all(trend["flat"] is not False for trend in found.values())
    return {"done": traffic.done, "failed": traffic.failed, "trends": found, "samples": samples}, passed
