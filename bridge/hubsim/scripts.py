"""Predefined scripts for simulated agents."""

from bridge.hubsim.turn import Script, Turn

DEMO_REPLY_DELAY = 1.0


async def echo_prompt(turn: Turn) -> None:
    """Reply with `echo: <text>` and the turn tag."""
    turn.send_reply(f"echo: {turn.text}")


async def echo_without_tag(turn: Turn) -> None:
    """Reply with `echo: <text>` without the turn tag, then report the activity `completed`."""
    turn.send_message(f"echo: {turn.text}")
    turn.report_activity("completed")


async def ignore_prompt(turn: Turn) -> None:
    """End the turn without sending a message."""


async def run_demo_turn(turn: Turn) -> None:
    """Send an interim message and then the reply. Request input if `turn.text` contains "ask me"."""
    if "ask me" in turn.text.lower():
        turn.request_input("Which topic shall I look into?")
        return
    turn.send_message("Working on it.")
    turn.report_activity("executing")
    await turn.sleep(DEMO_REPLY_DELAY)
    turn.send_reply(f"Hello from the simulated agent {turn.agent.slug}. You said: {turn.text}")


async def crash_agent(turn: Turn) -> None:
    await turn.sleep(DEMO_REPLY_DELAY)
    turn.simulate_crash("the container ran out of memory")


def make_slow_script(delay: float, answer: str) -> Script:
    """Return a script that replies with `answer` after `delay` seconds."""

    async def run_turn(turn: Turn) -> None:
        turn.report_activity("executing")
        await turn.sleep(delay)
        turn.send_reply(answer)

    return run_turn
