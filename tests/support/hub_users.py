"""Creates users and tokens on a simulated Hub."""

from tests.support.reactor import call_in_reactor


async def reply_with_sender(turn):
    turn.send_reply(turn.sender)


def issue_user_token(hub, user, project):
    scopes = ["agent:read", "agent:list", "agent:attach", "agent:message", "project:read", "inbox:read"]
    return call_in_reactor(hub.hub.accounts.issue_token, user, project, scopes)


def add_user(hub, name):
    """Create a user and its agent, both named `name`. Older Hubs let only the owner message an agent."""
    user = call_in_reactor(hub.hub.add_user, f"{name}@example.com")
    hub.add_agent(name, reply_with_sender, owner=user)
    return user
