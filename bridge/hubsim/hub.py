"""The simulated Hub's state and message routing."""

import random
import secrets
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from twisted.internet.interfaces import IReactorTime

from bridge.hubsim.accounts import Accounts
from bridge.hubsim.agent import SimulatedAgent, Template
from bridge.hubsim.faults import FaultInjector
from bridge.hubsim.files import File, FileStore
from bridge.hubsim.profile import NEWER, Profile
from bridge.hubsim.records import Json, Project, User, format_timestamp
from bridge.hubsim.scripts import echo_prompt
from bridge.hubsim.stream import build_event
from bridge.hubsim.traffic import TrafficLog
from bridge.hubsim.turn import Prompt, Script
from plugin_rpc.broker import StructuredMessage

MERGE_WINDOW = 2.0
_ROW_TIME_STEP = 2e-6  # keeps `createdAt` values unique at microsecond precision


class Hub:
    """Starts with one user, `admin`, and one template, `default`. `seed` makes ids deterministic."""

    def __init__(
        self,
        clock: IReactorTime,
        profile: Profile = NEWER,
        *,
        merge_window: float = MERGE_WINDOW,
        signing_key: bytes | None = None,
        seed: int | None = None,
    ) -> None:
        self.clock = clock
        self.profile = profile
        self.project_key = f"{profile.project_term}Id"
        self.merge_window = merge_window
        self.accounts = Accounts(clock, profile, signing_key or secrets.token_bytes(32))
        self.faults = FaultInjector()
        self.files = FileStore()
        self.traffic = TrafficLog()
        self.projects: dict[str, Project] = {}
        self.agents: dict[str, SimulatedAgent] = {}
        self.templates = {"default": Template()}
        self.publish_listeners: list[Callable[[str, StructuredMessage], object]] = []

        self.streams_enabled = True  # if False, stream requests return 501
        self.streams_lose_rows = False  # if True, open streams emit no message events
        self.publish_enabled = True
        self.has_web_ui = False  # if True, only an agent's first reply to each user is published
        self.delivery_delay = (
            0.0  # if not 0, a send is answered with `deferred` and delivered this much later
        )
        self.stores_replies_twice = False
        self.agent_quota: int | None = None
        self.default_max_turns = 0

        self._by_slug: dict[tuple[str, str], SimulatedAgent] = {}
        self._replied_pairs: set[tuple[str, str]] = set()
        self._random = random.Random(seed)
        self._last_row_time = 0.0
        self.admin = self.add_user("admin@example.com", role="admin")

    def generate_id(self) -> str:
        return str(uuid.UUID(int=self._random.getrandbits(128), version=4))

    def build_project_fields(self, project: Project) -> Json:
        return {f"{term}Id": project.id for term in self.profile.project_terms}

    def add_user(self, email: str, *, role: str = "member", name: str = "") -> User:
        user = User(self.generate_id(), email, name or email.partition("@")[0].title(), role)
        self.accounts.add_user(user)
        return user

    def add_project(self, slug: str, *, members: Iterable[User] | None = None) -> Project:
        """Add a project. If `members` is None, every user is a member."""
        project = Project(
            self.generate_id(), slug, None if members is None else {user.id for user in members}
        )
        self.projects[project.id] = project
        return project

    def add_agent(
        self,
        project: Project,
        slug: str,
        script: Script = echo_prompt,
        *,
        owner: User | None = None,
        **settings: Any,
    ) -> SimulatedAgent:
        """Add a running agent. `settings` are fields of `SimulatedAgent`."""
        agent = SimulatedAgent(
            hub=self,
            id=self.generate_id(),
            slug=slug,
            project=project,
            owner=owner or self.admin,
            script=script,
            **settings,
        )
        self.agents[agent.id] = self._by_slug[project.id, slug] = agent
        return agent

    def find_agent(self, project: Project, slug: str) -> SimulatedAgent | None:
        return self._by_slug.get((project.id, slug))

    def delete_agent(self, agent: SimulatedAgent) -> None:
        agent.stop()
        del self.agents[agent.id], self._by_slug[agent.project.id, agent.slug]

    def end_streams(self) -> None:
        for agent in self.agents.values():
            for stream in list(agent.streams):
                stream.end_stream()

    def derive_conversation_id(self, agent: SimulatedAgent, user_id: str) -> str:
        """Derive the id from `agent.id` and `user_id`, so that it needs no storage."""
        return agent.id[:19] + user_id[19:]

    def send_to_agent(self, agent: SimulatedAgent, sender_id: str, prompt: Prompt, type: str) -> Json:
        recipient = f"agent:{agent.slug}"
        row = self._store_message(
            agent, sender_id, (prompt.sender, sender_id), (recipient, agent.id), prompt.msg, type
        )
        if self.delivery_delay:
            self.clock.callLater(self.delivery_delay, agent.receive_prompt, prompt)
        else:
            agent.receive_prompt(prompt)
        return row

    def send_to_user(
        self, agent: SimulatedAgent, to: User | str, text: str, type: str, attachments: Sequence[str] = ()
    ) -> None:
        user = to if isinstance(to, User) else self.accounts.find_user(to)
        if user is None:
            recipient, user_id = str(to), ""
        else:
            name = user.email if self.profile.has_conversations else user.name or user.email
            recipient, user_id = f"user:{name}", user.id
        is_routed_to_web = (agent.id, user_id) in self._replied_pairs
        if self.has_web_ui:
            self._replied_pairs.add((agent.id, user_id))
        if self.profile.fans_out and self.profile.publishes_replies and not is_routed_to_web:
            self._publish_message(
                agent, recipient, user_id, msg=text, type=type, attachments=tuple(attachments)
            )
        sender = f"agent:{agent.slug}", agent.id
        routing = {"channel": "web", "threadId": format_thread_id(agent, user_id)}
        files = [
            self.files.add_file(self.generate_id(), path, agent.workspace[path], agent.id)
            for path in attachments
            if self.profile.stores_files and path in agent.workspace
        ]
        for _ in range(2 if self.stores_replies_twice else 1):
            self._store_message(agent, user_id, sender, (recipient, user_id), text, type, routing, files)
        if self.profile.publishes_replies and not self.profile.fans_out:
            self._publish_message(agent, recipient, user_id, msg=text, type=type)

    def notify_user(self, agent: SimulatedAgent, user_id: str, status: str, text: str) -> None:
        is_question = status == "WAITING_FOR_INPUT"
        type = "input-needed" if is_question else "state-change"
        sender, recipient = (f"agent:{agent.slug}", agent.id), f"user:{user_id}"
        first_text = (is_question and agent.message) or text
        for row_text in (first_text, text)[: self.profile.rows_per_notification]:
            self._store_message(agent, user_id, sender, (recipient, user_id), row_text, type)
        self._publish_message(
            agent,
            recipient,
            user_id,
            msg=first_text if self.profile.has_conversations else text,
            type=type,
            status=status if self.profile.fans_out else "",
            version=1,
            timestamp=format_timestamp(self.clock.seconds()),
        )

    def _store_message(
        self,
        agent: SimulatedAgent,
        user_id: str,
        sender: tuple[str, str],
        recipient: tuple[str, str],
        text: str,
        type: str,
        routing: Json | None = None,
        files: Sequence[File] = (),
    ) -> Json:
        self._last_row_time = max(self.clock.seconds(), self._last_row_time + _ROW_TIME_STEP)
        row = {
            "id": self.generate_id(),
            **self.build_project_fields(agent.project),
            "sender": sender[0],
            "senderId": sender[1],
            "recipient": recipient[0],
            "recipientId": recipient[1],
            "msg": text,
            "type": type,
            "read": False,
            "agentId": agent.id,
            "createdAt": format_timestamp(self._last_row_time),
        }
        if self.profile.returns_receipts:
            row["dispatchState"] = "dispatched"
        if self.profile.has_conversations:
            row.update(routing or {}, conversationId=self.derive_conversation_id(agent, user_id))
        agent.history.add_row(row, user_id)
        if not self.streams_lose_rows:
            event = build_event(row, files)
            for stream in list(agent.streams):
                stream.emit_event(event)
        return row

    def _publish_message(self, agent: SimulatedAgent, recipient: str, user_id: str, **fields: Any) -> None:
        if not (self.publish_enabled and self.publish_listeners):
            return
        topic = f"scion.{self.profile.project_term}.{agent.project.id}.user.{user_id}.messages"
        message = StructuredMessage(
            sender=f"agent:{agent.slug}",
            sender_id=agent.id,
            recipient=recipient,
            recipient_id=user_id,
            **fields,
        )
        for listener in self.publish_listeners:
            listener(topic, message)


def format_thread_id(agent: SimulatedAgent, user_id: str) -> str:
    return f"dm:agent:{agent.id}:user:{user_id}"
