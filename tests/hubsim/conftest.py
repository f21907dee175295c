import pytest
from twisted.internet.task import Clock

from bridge.hubsim.api import Api
from bridge.hubsim.hub import Hub
from bridge.hubsim.profile import NEWER, OLDER, PROFILES


class HubEnvironment:
    """A Hub on a fake clock, with a project, an echo agent and a member who owns no agent."""

    def __init__(self, profile):
        self.name = profile.name
        self.clock = Clock()
        self.clock.advance(1_800_000_000)
        self.hub = Hub(self.clock, profile, merge_window=0, seed=1)
        self.api = Api(self.hub)
        self.project = self.hub.add_project("demo")
        self.agent = self.hub.add_agent(self.project, "helper", shared=True)
        self.alice = self.hub.add_user("alice@example.com")
        self.published = []
        self.hub.publish_listeners.append(lambda topic, message: self.published.append((topic, message)))

    def send_request(self, method, path, body=None, user=None, token=None, **query):
        token = token or self.hub.accounts.mint_jwt(user or self.hub.admin)
        return self.api.handle_request(method, f"/api/v1/{path}", query, token, body)

    def send_get(self, path, **options):
        return self.send_request("GET", path, **options)

    def send_prompt(self, text, user=None, token=None, envelope=(), **flags):
        user = user or self.alice
        message = {"msg": text, "sender": f"user:{user.email}", "sender_id": user.id, **dict(envelope)}
        body = {"structured_message": message, **flags}
        response = self.send_request("POST", f"agents/{self.agent.id}/message", body, user, token)
        self.clock.advance(0)
        return response

    def create_agent(self, name, **fields):
        ids = {"projectId": self.project.id, "groveId": self.project.id}
        return self.send_request("POST", "agents", {"name": name, **ids, **fields})

    def list_rows(self, user=None):
        """Return the agent's messages that are visible to `user`, oldest first."""
        page = self.send_get(f"agents/{self.agent.id}/messages", user=user or self.alice).body
        return (page["items"] or [])[::-1]

    def list_texts(self, user=None):
        return [row["msg"] for row in self.list_rows(user)]


@pytest.fixture(params=list(PROFILES))
def environment(request):
    return HubEnvironment(PROFILES[request.param])


@pytest.fixture
def older():
    return HubEnvironment(OLDER)


@pytest.fixture
def newer():
    return HubEnvironment(NEWER)
