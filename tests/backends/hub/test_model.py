"""Thousands of random turns with faults and restarts. Each message contains its request number."""

import random
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import pytest

from bridge.config.snapshot import State as Storage
from bridge.config.snapshot import Timeouts
from bridge.hubsim.profile import MIDDLE, NEWER, OLDER
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import LimitExceeded, TaskNotCancelable, Unavailable
from bridge.protocol.model import FINAL_STATES
from bridge.protocol.model import TaskState as State
from bridge.protocol.requests import TaskRequest
from tests.support.core import build_send_request, get_result, get_text
from tests.support.hub_environment import make_jwt_caller, make_token_caller

pytestmark = pytest.mark.slow


TURNS_PER_RUN = 1260
AGENT_COUNT = 6
TIMEOUTS = Timeouts(task=150, input_reservation_timeout=20)
TRAILING_WINDOW, IDLE_TIMEOUT, DRAIN_TIMEOUT = 10, 90, 120
MAX_RECEIVE_DELAY = 45  # maximum seconds by which restarts and outages delay the receipt of a reply
RUNS = [
    (OLDER, ("stream", "publish")),
    (OLDER, ("publish",)),
    (OLDER, ("stream",)),
    (OLDER, ()),
    (MIDDLE, ("stream", "publish")),
    (MIDDLE, ("publish",)),
    (NEWER, ("stream", "publish")),
    (NEWER, ()),
]
BEHAVIOR_WEIGHTS = {
    "prompt": 40,
    "interim": 12,
    "idles": 4,
    "twice": 8,
    "trailing message": 8,
    "final text": 6,
    "asks": 8,
    "completes": 8,
    "pieces": 4,
    "only ends its turn": 4,
    "asks in plain text": 2,
    "blocks": 1,
    "no end signal": 1,
    "never": 1,
    "late": 1,
}


@dataclass(eq=False)
class Request:
    """The recorded state of one turn, on the caller's side and the agent's side."""

    number: int
    caller: Caller
    agent: AgentRef
    behavior: str
    task_id: str = ""
    canceled: bool = False
    delivery_count: int = 0
    context_id: str = ""
    prompted_at: float = 0
    # The agent's messages that the task must contain.
    expected_texts: list[str] = field(default_factory=list)
    # The tagged answer, which must be the whole first artifact if the task completes.
    expected_answer: str = ""


class Model:
    def __init__(self, environment, seed):
        self.environment = environment
        self.clock = environment.clock
        self.random = random.Random(seed)
        hub = environment.hub
        carol, dave = hub.add_user("carol@example.com"), hub.add_user("dave@example.com")
        service_user_callers = [Caller(f"key:{name}", name) for name in ("ann", "ben", "cy")]
        self.callers = [*service_user_callers, make_jwt_caller(carol), make_token_caller(hub, dave)]
        self.agents = [
            hub.add_agent(
                environment.project, f"a{n}", self.run_agent_turn, shared=True, sends_end_of_turn=n > 0
            )
            for n in range(AGENT_COUNT)
        ]
        for agent in self.agents:
            agent.inline_max_turns = 10**9 * (hub.profile is not OLDER and int(agent.slug[1:]) % 2)
            agent.on_interrupt = self.acknowledge_interrupt
            agent.subscribers[hub.admin.id] = ""
            self.instrument_prompts(agent)
        self.requests = []
        self.open_requests = []
        self.running = {}
        self.last_tag = {}
        # Agents whose drain may have timed out, or been aborted by a restart without the caller's token.
        self.unfinished_slugs = set()
        self.events = Counter()
        self.aborted_send_count = 0
        environment.sections |= {"timeouts": TIMEOUTS, "state": Storage(lease=300)}
        environment.live_lag = 0.3 * (seed % 2 == 0)
        environment.push_project_ids()
        environment.latency = lambda: self.random.choice((0.001, 0.001, 0.01, 0.2))

    async def run_agent_turn(self, turn):
        request = self.requests[int(turn.text)]
        slug, next_random, behavior = turn.agent.slug, self.random.random, request.behavior
        request.delivery_count += 1
        assert len(turn.prompts) == 1 or slug in self.unfinished_slugs
        self.running[slug] = request
        started_at, restarts = self.clock.seconds(), self.events["restarts"]
        final = f"answer <{request.number}>"

        def send_done_message(with_file):
            """Send the same text to every task. Only the filename identifies the request."""
            path = f"/workspace/file <{request.number}>.txt"
            turn.agent.workspace[path] = b"x"
            turn.send_message("Done.", attachments=[path] if with_file else [])

        def send_answer(tagged, text=final):
            if next_random() < 0.7:
                send_done_message(with_file=next_random() < 0.3)
            now = self.clock.seconds()
            if tagged:
                turn.send_reply(f"tagged {text}")
                self.last_tag[slug] = now, request.context_id
                self.unfinished_slugs.discard(slug)
                request.expected_texts.append(f"tagged {text}")
                request.expected_answer += f"tagged {text}"
                return
            turn.send_message(text)
            tagged_at, context_id = self.last_tag.get(slug, (0, None))
            is_in_trailing_window = (
                context_id != request.context_id
                and now - started_at < TRAILING_WINDOW
                and started_at - tagged_at < MAX_RECEIVE_DELAY
            )
            if not (is_in_trailing_window or slug in self.unfinished_slugs or request.canceled):
                request.expected_texts.append(text)

        await turn.sleep(next_random() * 2)
        if behavior in ("interim", "idles"):
            send_answer(False, f"interim <{request.number}>")
            turn.report_activity("idle" if behavior == "idles" else "executing")
            await turn.sleep(next_random() * (IDLE_TIMEOUT - 10 if behavior == "idles" else 8))
        if behavior == "asks":
            turn.request_input(f"question <{request.number}>", tagged=next_random() < 0.8)
            self.last_tag[slug] = self.clock.seconds(), request.context_id
        elif behavior == "asks in plain text":
            turn.report_activity("waiting_for_input", f"question <{request.number}>")
            await turn.sleep(next_random() * 4)
            send_answer(False, f"question <{request.number}>")
        elif behavior == "blocks":
            send_answer(False)
            turn.report_activity("blocked")
        elif behavior == "never":
            await turn.sleep(4)
        elif behavior == "late":
            overrun = next_random() * 2 * DRAIN_TIMEOUT
            await turn.sleep(TIMEOUTS.task)
            # The task's timeout was already running while its prompt was queued in the terminal.
            if (
                overrun + started_at - request.prompted_at > DRAIN_TIMEOUT - 2 * TRAILING_WINDOW
                or request.caller.forwarded_token
            ):
                self.unfinished_slugs.add(slug)
            await turn.sleep(overrun)
            send_answer(next_random() < 0.5)
            if restarts != self.events["restarts"] and request.caller.forwarded_token:
                # The token was erased as the task failed.
                request.expected_texts.clear()
        else:
            tagged = behavior not in ("completes", "no end signal", "only ends its turn")
            if behavior == "pieces":
                piece, hub = f"tagged piece <{request.number}>\n", turn.agent.hub
                turn.send_piece(piece)
                # Only an older Hub's second row is a duplicate. Elsewhere it is a repeated message.
                request.expected_answer = piece * (
                    1 + (hub.stores_replies_twice and hub.profile is not OLDER)
                )
            send_answer(tagged)
            if behavior in ("twice", "trailing message", "final text"):
                await turn.sleep(next_random() * (TRAILING_WINDOW - 1))
                send_done_message(with_file=True)
            if behavior == "twice":
                turn.send_reply(f"tagged second answer <{request.number}>")
            elif behavior == "trailing message":
                turn.send_message(f"trailing <{request.number}>")
            elif behavior == "final text":
                turn.final_text = f"closing words <{request.number}>"
            if behavior == "completes" or (tagged and next_random() < 0.2):
                turn.report_activity("completed", f"summary <{request.number}>")

    async def acknowledge_interrupt(self, turn):
        if self.random.random() < 0.5:
            await turn.sleep(self.random.random())
            turn.send_reply("stopped")

    def instrument_prompts(self, agent):
        receive = agent.receive_prompt

        def check_prompt(prompt):
            if prompt.interrupt and agent.terminal.turn is not None:
                assert self.running[agent.slug].task_id == prompt.metadata["a2aTaskId"]
                self.events["interrupts"] += 1
            if not prompt.interrupt:
                self.requests[int(prompt.text)].prompted_at = self.clock.seconds()
            receive(prompt)

        agent.receive_prompt = check_prompt

    def call_service(self, operation, request, *args):
        return self.environment.run_coroutine(
            getattr(self.environment.core.service, operation)(
                self.environment.core.config.current, request.caller, request.agent, *args
            )
        )

    def get_task(self, request):
        pending_task = self.environment.core.service.get_task(
            self.environment.core.config.current, request.caller, request.agent, TaskRequest(request.task_id)
        )
        return get_result(self.clock, pending_task)

    def submit_request(self, caller, agent, task_id=""):
        (behavior,) = self.random.choices(list(BEHAVIOR_WEIGHTS), list(BEHAVIOR_WEIGHTS.values()))
        request = Request(len(self.requests), caller, agent, behavior)
        self.requests.append(request)
        try:
            message = build_send_request(str(request.number), wait=False, task_id=task_id)
            task = self.call_service("send_message", request, message, "1.0")
            request.task_id, request.context_id = task.id, task.context_id
        except Unavailable, LimitExceeded:
            self.requests.pop()
        else:
            self.open_requests.append(request)

    def review_open_requests(self):
        for request in list(self.open_requests):
            state = self.get_task(request).status.state
            if state in FINAL_STATES:
                self.open_requests.remove(request)
                if state is State.INPUT_REQUIRED and self.random.random() < 0.9:
                    self.submit_request(request.caller, request.agent, request.task_id)
            elif self.random.random() < 0.015:
                request.canceled = True
                with suppress(TaskNotCancelable):
                    self.call_service("cancel_task", request, TaskRequest(request.task_id))
                if request.caller.forwarded_token:
                    self.unfinished_slugs.add(request.agent.slug)

    def inject_fault(self):
        environment, hub, next_random = self.environment, self.environment.hub, self.random.random
        sample = next_random()
        if sample < 0.03:
            self.events["restarts"] += 1
            self.clock.advance(next_random())
            if sample < 0.02:
                self.aborted_send_count += AGENT_COUNT
                environment.kill_bridge()
            else:
                environment.stop_bridge()
            self.clock.advance(next_random() * 5)
            environment.start_bridge()
        elif sample < 0.04:
            environment.is_hub_down = True
            hub.end_streams()
            self.clock.advance(next_random() * 10)
            environment.is_hub_down = False
        elif sample < 0.06:
            route = self.random.choice(("send", "agent", "messages"))
            hub.faults.inject_error(route, self.random.choice((429, 503)), retry_after=1)
        elif sample < 0.07:
            hub.faults.inject_error("send", 504, handled=True)
        elif sample < 0.08:
            hub.stores_replies_twice = next_random() < 0.5

    def run_turns(self, turn_count):
        while len(self.requests) < turn_count:
            open_counts = Counter(request.agent.slug for request in self.open_requests)
            for agent in self.agents:
                for _ in range(self.random.randint(0, 3) - open_counts[agent.slug]):
                    self.submit_request(self.random.choice(self.callers), AgentRef("demo", agent.slug))
            self.clock.advance(self.random.random() * 12)
            self.inject_fault()
            self.review_open_requests()
        while self.open_requests:
            self.clock.advance(30)
            self.review_open_requests()
        self.clock.advance(TIMEOUTS.task + 3 * DRAIN_TIMEOUT)

    def find_violations(self):
        unknown_count = 0
        for request in self.requests:
            task = self.get_task(request)
            messages = [*task.history, *filter(None, [task.status.message])]
            task_texts = [get_text(container) for container in (*task.artifacts, *messages)]
            files = [part.filename for artifact in task.artifacts for part in artifact.parts if part.filename]
            self.events["files"] += len(files)
            for text in task_texts + files:
                for number in re.findall(r"<(\d+)>", text):
                    source = self.requests[int(number)]
                    if source.caller != request.caller:
                        yield f"another caller's {text!r} reached {request}"
                    elif source.task_id != request.task_id and text.startswith("tagged"):
                        yield f"another task's {text!r} reached {request}"
                    elif source.context_id != request.context_id and request.behavior != "never":
                        # Without a turn counter, a silent turn can take its caller's one trailing message.
                        yield f"another context's {text!r} reached {request}"
            yield from (
                f"{text!r} was lost from {request}: {task_texts}"
                for text in request.expected_texts
                if not any(text in task_text.split("\n") for task_text in task_texts)
            )
            answers = [artifact for artifact in task.artifacts if artifact.name == "answer"]
            for answer in answers:
                self.events[answer.metadata["matchedBy"]] += 1
            if (
                request.expected_answer
                and request.behavior != "late"
                and task.status.state is State.COMPLETED
                and request.expected_answer not in [get_text(answer) for answer in answers[:1]]
            ):
                yield f"the first answer of {request} is wrong: {task_texts}"
            if request.delivery_count > 1:
                yield f"{request} was delivered twice"
            if any(text.startswith("Delivery unknown") for text in task_texts):
                unknown_count += 1
            elif not request.delivery_count and not request.canceled:
                yield f"{request} was never delivered: {task_texts}"
            self.events[task.status.state] += 1
        if unknown_count > self.aborted_send_count:
            yield f"{unknown_count} deliveries are unknown"


@pytest.mark.parametrize("seed", range(len(RUNS)))
def test_replies_reach_only_their_own_tasks(make_environment, seed):
    profile, sources = RUNS[seed % len(RUNS)]
    model = Model(make_environment(profile, sources), seed)
    model.run_turns(TURNS_PER_RUN)
    violations = list(model.find_violations())
    assert not violations, "\n".join(violations)
    for outcome in ("restarts", "interrupts", State.FAILED, State.CANCELED, State.INPUT_REQUIRED):
        assert model.events[outcome] > 0, outcome
    assert (model.events["files"] > 0) == (profile is not OLDER and bool(sources))
    assert (model.events["turn_counter"] > 0) == (profile is not OLDER)
    assert model.events[State.COMPLETED] > TURNS_PER_RUN * 0.7
