"""Generates load during a fault, and verifies the invariants of the acknowledged tasks."""

import json
import random
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import ThreadingHTTPServer

import httpx

from tests.support.bridge import API_KEY, get_answer_text
from tests.support.reactor import call_in_reactor
from tests.support.sockets import QuietHandler
from tests.support.waiting import wait_until

# Each caller keeps this many tasks open, so that a lost or reordered queue is always detectable.
BACKLOG = 4
TASKS_PER_WEBHOOK = 3
TERMINAL_STATES = ("TASK_STATE_COMPLETED", "TASK_STATE_FAILED")


def find_sends_in_flight(connection, agents):
    """Return the ids of tasks whose send is checkpointed but has not reached the Hub. Closes `connection`."""
    with closing(connection) as db:
        rows = db.execute("SELECT task_id FROM bridge_lanes WHERE note NOTNULL").fetchall()
    arrived = call_in_reactor(lambda: {p.metadata["a2aTaskId"] for agent in agents for p in agent.prompts})
    return {task_id for (task_id,) in rows} - arrived


def build_pool_projects(agents):
    """Return the `projects` setting with the pool `team` of `agents`."""
    return [{"slug": "demo", "pools": [{"name": "team", "agents": [agent.slug for agent in agents]}]}]


def build_echo_script(seed):
    """Return an echo script with random delays, so that replies also arrive while the bridge is down."""
    rng = random.Random(seed)

    async def echo_after_delay(turn):
        await turn.sleep(rng.choice([0, 0.005, 0.02, 0.1]))
        turn.send_reply(f"echo: {turn.text}")

    return echo_after_delay


class _Receiver(QuietHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(OSError, ValueError):  # the sender was killed
            super().handle()

    def do_POST(self):
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"]))).get("statusUpdate")
        if event and event["status"]["state"] in TERMINAL_STATES:
            self.server.terminal_task_ids.add(event["taskId"])
        self.send_response(204)
        self.end_headers()


@dataclass
class SentTask:
    agent: object
    text: str
    task_id: str
    has_webhook: bool
    task: dict | None = None


class LoadGenerator:
    """One caller per agent. A send is retried with the same id on random replicas until acknowledged."""

    def __init__(self, agents, bridges, *, headers=None, seed=0, pool=None):
        """With `pool`, every caller uses that pool's URL, and a new context for each task."""
        self.pool = pool
        self.agents, self.bridges, self.seed = agents, bridges, seed
        self.sent = []
        self.rejections = Counter()
        self._http = httpx.Client(headers=headers or {"X-API-Key": API_KEY}, timeout=30, trust_env=False)
        self._stopping, self._aborted = threading.Event(), threading.Event()
        self._errors = []
        self._callers = [
            threading.Thread(target=self._run_caller, args=(agent,), daemon=True) for agent in agents
        ]
        self._receiver = ThreadingHTTPServer(("127.0.0.1", 0), _Receiver)
        self._receiver.terminal_task_ids = set()

    def __enter__(self):
        threading.Thread(target=self._receiver.serve_forever, daemon=True).start()
        for caller in self._callers:
            caller.start()
        return self

    def __exit__(self, *_):
        self._aborted.set()
        self._receiver.shutdown()
        self._receiver.server_close()

    def count_finished_tasks(self):
        assert not self._errors, self._errors
        return sum(sent.task is not None for sent in self.sent)

    def wait_for_tasks(self, count):
        target_count = self.count_finished_tasks() + count
        wait_until(lambda: self.count_finished_tasks() >= target_count, 90)

    def verify_tasks(self):
        """Wait for all tasks. Return those that failed as "delivery unknown", the only permitted failure."""
        self._stopping.set()
        wait_until(lambda: self._errors or not any(caller.is_alive() for caller in self._callers), 120)
        assert self.count_finished_tasks() == len(self.sent)
        unknown = [
            sent for sent in self.sent if "delivery unknown" in json.dumps(sent.task["status"]).lower()
        ]
        for agent in self.agents:
            delivered = [sent for sent in self.sent if sent.agent is agent and sent not in unknown]
            texts = [sent.text for sent in delivered]
            assert [get_answer_text(sent.task) for sent in delivered] == [f"echo: {text}" for text in texts]
            assert {len(sent.task["artifacts"]) for sent in delivered} == {1}
            if self.pool:
                continue
            # Exactly once and in order. The simulator retains only the latest prompts, but counts all.
            assert agent.prompt_count == len(texts)
            assert [prompt.text for prompt in agent.prompts] == texts[-len(agent.prompts) :]
        assert sum(agent.prompt_count for agent in self.agents) == len(self.sent) - len(unknown)
        webhook_task_ids = {sent.task_id for sent in self.sent if sent.has_webhook}
        wait_until(lambda: self._receiver.terminal_task_ids == webhook_task_ids, 60)
        return unknown

    def _run_caller(self, agent):
        rng = random.Random(f"{self.seed} {agent.slug}")
        open_tasks, count = [], 0
        try:
            while open_tasks or not self._stopping.is_set():
                if len(open_tasks) < BACKLOG and not self._stopping.is_set():
                    count += 1
                    open_tasks.append(
                        self._send_message(
                            rng, agent, f"{agent.slug} {count}", count % TASKS_PER_WEBHOOK == 0
                        )
                    )
                    self.sent.append(open_tasks[-1])
                    continue
                task = self._call_rpc(rng, agent, "GetTask", {"id": open_tasks[0].task_id})
                if task["status"]["state"] in TERMINAL_STATES:
                    open_tasks.pop(0).task = task
                else:
                    time.sleep(0.03)
        except Exception as error:
            self._errors.append(error)

    def _send_message(self, rng, agent, text, has_webhook):
        configuration = {"returnImmediately": True}
        if has_webhook:
            configuration["taskPushNotificationConfig"] = {
                "url": f"http://127.0.0.1:{self._receiver.server_port}"
            }
        message = {"messageId": text, "role": "ROLE_USER", "parts": [{"text": text}]}
        result = self._call_rpc(
            rng, agent, "SendMessage", {"message": message, "configuration": configuration}
        )
        return SentTask(agent, text, result["task"]["id"], has_webhook)

    def _call_rpc(self, rng, agent, method, params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        while not self._aborted.is_set():
            with suppress(httpx.TransportError):
                response = self._http.post(
                    f"{rng.choice(self.bridges).get_agent_url(self.pool or agent.slug)}/jsonrpc", json=body
                )
                if response.status_code != 503:
                    assert "result" in response.json(), response.text
                    return response.json()["result"]
                assert "Retry-After" in response.headers
                self.rejections[response.json()["error"]["message"]] += 1
            time.sleep(0.03)
        raise TimeoutError("the test has ended")
