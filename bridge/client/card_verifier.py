"""Verifies card signatures against `trusted_card_keys`."""

import os
from pathlib import Path
from typing import Any

from twisted.internet.interfaces import IReactorTime

from bridge.client.card import Card
from bridge.client.errors import BadInput, UntrustedCard
from bridge.client.http import HttpClient, Request
from bridge.client.options import OPTIONS_BY_FIELD, ClientOptions
from bridge.client.origins import Origin
from bridge.protocol.errors import InvalidAgentResponse
from bridge.protocol.model import JsonObject
lazy from bridge.protocol.keys import read_key_set
lazy from bridge.protocol.signatures import BadSignature, verify_card  # jwt is slow to import

# Seconds that the key set is cached, which bounds the delay before a key change takes effect.
KEY_SET_TTL = 60
_KEYS_OPTION = OPTIONS_BY_FIELD["trusted_card_keys"]
_REQUIRE_OPTION = OPTIONS_BY_FIELD["require_signed_cards"]


class CardVerifier:
    def __init__(self, clock: IReactorTime, http: HttpClient, options: ClientOptions) -> None:
        self._clock, self._http, self._options = clock, http, options
        self._keys: list[Any] = []
        self._keys_expire_at = 0.0

    async def verify_signature(self, json: JsonObject, source: Origin, *, extended: bool = False) -> Card:
        signed, required = bool(json.get("signatures")), self._options.require_signed_cards
        if required and not signed:
            raise UntrustedCard(f"The card from {source} is not signed, and {_REQUIRE_OPTION} is on")
        if required and not self._options.trusted_card_keys:
            raise UntrustedCard(
                f"{_REQUIRE_OPTION} is on, but {_KEYS_OPTION} names no keys to check a signature against"
            )
        if not (signed and self._options.trusted_card_keys):
            return Card(json, source, "unverified" if signed else "unsigned", extended)

        try:
            return Card(verify_card(json, await self._get_trusted_keys()).card, source, "verified", extended)
        except BadSignature as error:
            raise UntrustedCard(f"The card from {source} does not match {_KEYS_OPTION}. {error}") from None

    async def _get_trusted_keys(self) -> list[Any]:
        if self._clock.seconds() >= self._keys_expire_at:
            location = self._options.trusted_card_keys
            try:
                self._keys = read_key_set(await self._fetch_key_set(location))
            except (ValueError, OSError, InvalidAgentResponse) as error:
                # Discovery skips an invalid response, and could then select an unsigned card.
                raise BadInput(
                    f"{_KEYS_OPTION}: cannot use {location}: {getattr(error, 'strerror', error)}"
                ) from None
            self._keys_expire_at = self._clock.seconds() + KEY_SET_TTL
        return self._keys

    async def _fetch_key_set(self, location: str) -> bytes:
        if "://" not in location:
            return Path(os.path.expanduser(location)).read_bytes()
        response = await self._http.fetch_document(Request("GET", location, allow_cleartext_proxy=False))
        if response.code != 200:
            raise ValueError(f"it answered HTTP {response.code}")
        return response.body
