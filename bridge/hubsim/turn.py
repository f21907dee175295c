"""The API available to an agent's script."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.task import deferLater

from bridge.hubsim.files import File
lazy from bridge.hubsim.agent import SimulatedAgent

_TAG = re.compile(r"\[a2a:[a-z0-9]{8}\]")


@dataclass(frozen=True, slots=True)
class Prompt:
    """One message delivered to the agent."""

    msg: str
    sender: str
    interrupt: bool = False
    attachments: Sequence[str] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    files: Sequence[File] = ()  # uploaded

    @property
    def tag(self) -> str:
        """The turn tag in the last paragraph of `msg`, including brackets, or an empty string."""
        match = _TAG.search(self.msg.rpartition("\n\n")[2])
        return match[0] if match else ""

    @property
    def text(self) -> str:
        """`msg` without the last paragraph, and without the first if that also contains the tag."""
        if not self.tag:
            return self.msg
        text = self.msg.rpartition("\n\n")[0]
        header, _, body = text.partition("\n\n")
        return body if self.tag in header else text


class Turn:
    """One run of a script. Of merged prompts, the last supplies `sender`, `tag` and `text`.

    After an interrupt, a stop or a crash every method raises CancelledError, which ends the script.
    """

    def __init__(self, agent: SimulatedAgent, prompts: Sequence[Prompt]) -> None:
        self.agent = agent
        self.prompts = prompts
        self.sender = prompts[-1].sender
        self.tag = prompts[-1].tag
        self.text = prompts[-1].text
        # The last terminal output. Older Hubs send it to the agent's owner at the end of the turn.
        self.final_text = ""
        self.stopped = False
        self._sleep_timer: Deferred[None] | None = None

    @property
    def prompt(self) -> str:
        return "\n\n".join(prompt.msg for prompt in self.prompts)

    def send_message(self, text: str, *, to: str | None = None, attachments: Sequence[str] = ()) -> None:
        """Send `text` unmodified to `to` (`user:<email>`), which defaults to the prompt's sender."""
        self._raise_if_stopped()
        self.final_text = text
        self.agent.send_message(to or self.sender, text, attachments=attachments)

    def send_reply(self, text: str, *, attachments: Sequence[str] = ()) -> None:
        """Send the text followed by the turn tag, if the prompt had one."""
        self.send_message(f"{text} {self.tag}" if self.tag else text, attachments=attachments)

    def send_piece(self, text: str) -> None:
        """Send `text` with the tag for a piece of a long answer, which `send_reply` ends."""
        self.send_message(f"{text} {self.tag[:-1]}+]")

    def request_input(self, text: str, *, tagged: bool = True) -> None:
        """Send `text` with the question tag or, if untagged, as `input-needed` with `waiting_for_input`."""
        if tagged and self.tag:
            self.send_message(f"{text} {self.tag[:-1]}?]")
            return
        self._raise_if_stopped()
        to_owner = self.agent.hub.profile.sends_end_of_turn_to_owner
        self.agent.send_message(self.agent.owner if to_owner else self.sender, text, type="input-needed")
        self.report_activity("waiting_for_input", text)

    def report_activity(self, name: str, detail: str = "") -> None:
        """Report the activity `name`. `idle` is mapped to the profile's `idle_activity`."""
        self._raise_if_stopped()
        self.agent.report_activity(name, detail)

    def declare_idle(self) -> None:
        """Report the sticky activity `idle`, with which a newer agent says that it has nothing more to do."""
        self.report_activity("idle")
        self.agent.activity = "idle"

    def end_harness_turn(self) -> None:
        """End the harness's turn, as before a wait for a child agent. The script continues as the next."""
        self._raise_if_stopped()
        self.agent.finish_turn("")

    def join_queued_prompts(self) -> Turn | None:
        """Add any queued prompts to this turn, as Claude Code does after a tool call. Return their view."""
        self._raise_if_stopped()
        prompts = self.agent.terminal.take_queued_prompts()
        return Turn(self.agent, prompts) if prompts else None

    async def sleep(self, seconds: float) -> None:
        self._raise_if_stopped()
        self._sleep_timer = deferLater(self.agent.hub.clock, seconds)
        await self._sleep_timer
        self._sleep_timer = None

    def simulate_crash(self, reason: str = "the agent crashed") -> NoReturn:
        self._raise_if_stopped()
        self.agent.simulate_crash(reason)
        raise CancelledError

    def stop(self) -> None:
        self.stopped = True
        if self._sleep_timer is not None:
            self._sleep_timer.cancel()

    def _raise_if_stopped(self) -> None:
        if self.stopped:
            raise CancelledError


Script = Callable[[Turn], Awaitable[object]]
