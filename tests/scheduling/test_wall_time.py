"""Times that other programs read or write follow the wall clock."""

from msgspec.structs import replace
from twisted.internet.task import Clock

from bridge.auth.authenticator import Authenticator
from bridge.protocol.security import Security
from bridge.server.publisher import CardPublisher
from tests.support.auth import build_snapshot, get_auth_result
from tests.support.card_samples import AGENT, SETTINGS
from tests.support.hub_tokens import SIGNING_KEY, create_hub_jwt
from tests.support.wall_clock import HOUR, step_wall_clock


def test_a_jwt_expires_by_the_wall_clock():
    clock = Clock()
    authenticator = Authenticator(clock, hub_signing_key=lambda: SIGNING_KEY)
    snapshot, token = build_snapshot(scheme="hubJWT"), create_hub_jwt(clock)
    assert get_auth_result(authenticator, snapshot, bearer=token) == "hub:u1"
    step_wall_clock(clock, HOUR)
    assert get_auth_result(authenticator, snapshot, bearer=token) == 401


def test_a_changed_card_has_a_later_last_modified_after_a_step_backwards():
    clock = Clock()
    cards = CardPublisher(lambda snapshot: Security(), None, clock)
    step_wall_clock(clock, 2 * HOUR)
    assert cards.get_agent_card(SETTINGS, AGENT).modified_at == 2 * HOUR
    step_wall_clock(clock, -HOUR)
    assert cards.get_agent_card(SETTINGS, replace(AGENT, description="New")).modified_at > 2 * HOUR
