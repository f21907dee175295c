"""An agent's one terminal: it buffers prompts and runs one turn at a time."""

from collections import deque

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IDelayedCall
from twisted.logger import Logger

from bridge.hubsim.turn import Prompt, Turn
lazy from bridge.hubsim.agent import SimulatedAgent

_log = Logger()


class Terminal:
    def __init__(self, agent: SimulatedAgent) -> None:
        self._agent = agent
        self._buffered: list[Prompt] = []
        self._queued_batches: deque[list[Prompt]] = deque()
        self._merge_timer: IDelayedCall | None = None
        self.turn: Turn | None = None

    def enqueue_prompt(self, prompt: Prompt) -> None:
        hub = self._agent.hub
        if prompt.interrupt:
            self._stop_turn()
            self._queued_batches.appendleft([prompt])
            self._schedule_turn()
        elif hub.merge_window:
            self._buffered.append(prompt)
            self._cancel_merge()
            self._merge_timer = hub.clock.callLater(hub.merge_window, self._flush_buffer)
        else:
            self._queued_batches.append([prompt])
            self._schedule_turn()

    def take_queued_prompts(self) -> list[Prompt]:
        """Remove and return the prompts that have left the Hub's buffer and wait for the next turn."""
        prompts = [prompt for batch in self._queued_batches for prompt in batch]
        self._queued_batches.clear()
        return prompts

    def reset(self) -> None:
        """Stop the running turn, and discard buffered and queued prompts."""
        self._cancel_merge()
        self._buffered.clear()
        self._queued_batches.clear()
        self._stop_turn()

    def _cancel_merge(self) -> None:
        if self._merge_timer is not None:
            self._merge_timer.cancel()
            self._merge_timer = None

    def _stop_turn(self) -> None:
        turn, self.turn = self.turn, None
        if turn is not None:
            turn.stop()

    def _flush_buffer(self) -> None:
        self._merge_timer = None
        self._queued_batches.append(self._buffered)
        self._buffered = []
        self._start_turn()

    def _schedule_turn(self) -> None:
        # Deferred, so that the turn never starts inside the request that delivered the prompt.
        if self._queued_batches:
            self._agent.hub.clock.callLater(0, self._start_turn)

    def _start_turn(self) -> None:
        if self.turn is None and self._queued_batches:
            self.turn = Turn(self._agent, self._queued_batches.popleft())
            Deferred.fromCoroutine(self._run_turn(self.turn))

    async def _run_turn(self, turn: Turn) -> None:
        agent = self._agent
        script = agent.on_interrupt if turn.prompts[0].interrupt else agent.script
        agent.report_activity("thinking", "Processing")
        try:
            await script(turn)
        except CancelledError:
            pass
        except Exception as error:
            _log.failure("The script of agent {slug} failed", slug=agent.slug)
            agent.simulate_crash(f"the script failed: {error!r}")
        if not turn.stopped:
            self.turn = None
            agent.finish_turn(turn.final_text)
            self._schedule_turn()
