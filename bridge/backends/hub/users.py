"""Maps each caller to the Hub identity that is used for its requests."""

from functools import partial

from twisted.internet.interfaces import IReactorTime

from bridge.backends.hub.api import HubApi
from bridge.backends.hub.errors import HubError, TemporarilyUnavailable
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.lookup_cache import LookupCache
from bridge.config.snapshot import Hub
from bridge.protocol.caller import Caller, HubUser
from bridge.protocol.errors import Unavailable

IDENTITY_TTL = 10 * 60
_SETTINGS_OUTAGE = "the bridge's hub settings are incomplete or wrong"


class Users:
    def __init__(self, api: HubApi, clock: IReactorTime, settings: Hub, key: bytes | None) -> None:
        self._api = api
        self._settings = settings
        self._key = key
        self._identities: LookupCache[Identity] = LookupCache(clock, IDENTITY_TTL)

    def list_missing_settings(self) -> list[str]:
        """Return the unset settings that are required to authenticate as the service user."""
        settings = self._settings
        required_settings = {
            "hub.endpoint": settings.endpoint,
            "hub.user": settings.user,
            "hub.signing_key": self._key,
        }
        return [name for name, value in required_settings.items() if not value]

    async def get_service_identity(self) -> Identity:
        return self._identities.get(None) or await self._identities.load(None, self._resolve_service_identity)

    async def get_caller_identity(self, caller: Caller) -> Identity:
        token, user = caller.forwarded_token, caller.hub_user
        return self.get_cached_identity(caller) or await self._identities.load(
            token or user, partial(self._resolve_caller_identity, user, token)
        )

    def get_cached_identity(self, caller: Caller) -> Identity | None:
        return self._identities.get(caller.forwarded_token or caller.hub_user)  # None for the service user

    async def is_registered(self, email: str) -> bool:
        """Call after authentication, which does not prove registration: an older Hub accepts any user."""
        try:
            return (
                await self._api.find_user(Identity(email, email, "admin", key=self._key), email) is not None
            )
        except HubError as error:
            if not error.is_access_denied:
                raise
            return True  # this Hub verifies users, so the authenticated user is registered

    async def is_signing_key_accepted(self) -> bool:
        """Whether the Hub accepts a token for `hub.user` now. False if that cannot be determined."""
        try:
            await self._api.get_current_user(await self.get_service_identity())
        except HubError, Unavailable:
            return False
        return True

    async def _resolve_service_identity(self) -> Identity:
        if missing := self.list_missing_settings():
            unset = f"{' and '.join(missing)} {'are' if len(missing) > 1 else 'is'}"
            raise TemporarilyUnavailable(
                _SETTINGS_OUTAGE, f"The bridge cannot sign in to the Hub until {unset} set"
            )
        email, user_id = self._settings.user, self._settings.user_id
        # Only older Hubs accept a token with an unknown user id.
        configured_identity = Identity(
            email, user_id or email, "admin", key=self._key, is_service_user=True, is_registered=bool(user_id)
        )
        try:
            user = await self._api.find_user(configured_identity, email)
        except HubError:
            if not user_id:
                raise
            user = None
        if user is None:
            return configured_identity
        if user_id and user_id.lower() != user.id:
            # Such a Hub would run the prompts, and address their replies to the other id.
            raise TemporarilyUnavailable(
                _SETTINGS_OUTAGE, f"hub.user_id is not the id of {email}. Set it to {user.id}"
            )
        return Identity(email, user.id, "admin", key=self._key, is_service_user=True)

    async def _resolve_caller_identity(self, user: HubUser | None, token: str | None) -> Identity:
        if token is not None:
            current_user = (
                user if user and user.id else await self._api.get_current_user(Identity("", "", token=token))
            )
            return Identity(current_user.email, current_user.id, token=token)
        if user is None:
            return await self._resolve_service_identity()
        if self._key is None:
            raise TemporarilyUnavailable(
                _SETTINGS_OUTAGE,
                f"The bridge cannot act as {user.email} on the Hub until hub.signing_key is set",
            )
        if user.id:
            return Identity(user.email, user.id, user.role or "member", key=self._key)
        # Only a user from the operator's configuration can lack an id.
        hub_user = await self._api.find_user(await self.get_service_identity(), user.email)
        if hub_user is None:
            raise Unavailable(f"The Hub has no user {user.email}, whom this caller is set to act as")
        return Identity(hub_user.email, hub_user.id, user.role or hub_user.role or "member", key=self._key)

    async def introspect_token(self, token: str) -> HubUser | None:
        try:
            current_user = await self._api.get_current_user(Identity("", "", token=token))
        except HubError as error:
            if error.is_access_denied:
                return None
            raise Unavailable(str(error), retry_after=error.retry_after or None) from None
        return (
            HubUser(current_user.email, current_user.id, current_user.role)
            if current_user.id and current_user.email
            else None
        )
