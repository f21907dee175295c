"""The simulated Hub in its own process. Arguments: a profile, and the output file for its addresses and keys.

Every agent repeats the tag, and acts on the first word it is sent:
    stamp SECONDS   thinks that long, then echoes with the time of its reply
    work SECONDS    sends an interim message, works that long, then echoes
    span SECONDS    thinks that long, then echoes with its slug and the Unix times of the prompt and the reply
    ask             asks a question
    (other)         echoes
"""

import json
import sys
import time
from pathlib import Path

from twisted.internet.task import LoopingCall

from bridge.cli import runtime
from bridge.hubsim import web
from bridge.hubsim.hub import Hub
from bridge.hubsim.profile import PROFILES

AGENTS = [f"agent-{number}" for number in range(32)]
# Kept busy by the rows that need open tasks.
SPARE_AGENTS = [f"spare-{number}" for number in range(32)]
ALL_AGENTS = [*AGENTS, *SPARE_AGENTS, *(f"extra-{number}" for number in range(32))]
# Seconds between writes of the request count of each route.
COUNTS_INTERVAL = 0.25
TOKEN_TTL = 24 * 3600


async def run_script(turn):
    word, _, rest = turn.text.partition(" ")
    if word == "ask":
        turn.request_input("Which one?")
        return
    if word == "span":
        started_at = time.time()
        await turn.sleep(float(rest.split()[0]))
        turn.send_reply(f"echo: {turn.text}|{turn.agent.slug}|{started_at}|{time.time()}")
        return
    if word == "work":
        turn.send_message("Working on it.")
    if word in ("stamp", "work") and (seconds := float(rest.split()[0])):
        await turn.sleep(seconds)
    turn.send_reply(f"echo: {turn.text}" + (f" at {time.monotonic()}" if word == "stamp" else ""))


async def acknowledge_interrupt(turn):
    turn.send_reply("Stopped.")


def write_atomically(path, value):
    partial_path = path.with_suffix(".part")
    partial_path.write_text(json.dumps(value))
    partial_path.rename(path)


async def main(reactor):
    hub = Hub(reactor, PROFILES[sys.argv[1]], merge_window=0)
    project, user, server = hub.add_project("bench"), hub.admin, web.start_server(reactor, hub)
    agents = [
        hub.add_agent(project, slug, run_script, on_interrupt=acknowledge_interrupt) for slug in ALL_AGENTS
    ]
    info = {
        "url": server.url,
        "agents": {agent.slug: f"{server.url}/api/v1/agents/{agent.id}" for agent in agents},
        "user": user.email,
        "user_id": user.id,
        "signing_key": hub.accounts.key_file_text,
        "jwt": hub.accounts.mint_jwt(user, TOKEN_TTL),
        "access_token": hub.accounts.issue_token(user, project),
    }
    counts_path = Path(sys.argv[2]).with_name("requests.json")
    info["request_counts_path"] = str(counts_path)
    LoopingCall(write_atomically, counts_path, hub.traffic.counts).start(COUNTS_INTERVAL)
    write_atomically(Path(sys.argv[2]), info)
    await runtime.wait_for_stop_signal()


if __name__ == "__main__":
    runtime.run(main)
