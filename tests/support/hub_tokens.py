"""Hub credentials for authentication tests."""

import jwt

from bridge.protocol.caller import HubUser
from bridge.protocol.errors import Unavailable

TOKEN = "scion_pat_good"
USER = HubUser("u@example.com", "u1", "member")
SIGNING_KEY = bytes(range(64))


class FakeHub:
    def __init__(self):
        self.users = {TOKEN: USER, "ya29.other": USER}
        self.requested_tokens = []
        self.is_down = False
        self.delay = None

    async def look_up_user(self, token):
        self.requested_tokens.append(token)
        if self.delay:
            await self.delay
        if self.is_down:
            raise Unavailable("The Hub is down")
        return self.users.get(token)


def create_hub_jwt(clock, key=SIGNING_KEY, algorithm="HS256", **changes):
    claims = {"iss": "scion-hub", "aud": ["scion-hub-api"], "uid": "u1", "email": USER.email}
    claims |= {"role": "member", "type": "cli", "exp": clock.seconds() + 900} | changes
    return jwt.encode(
        {name: value for name, value in claims.items() if value is not None},
        key and jwt.Key.load(key, algorithm),
        algorithm,
    )
