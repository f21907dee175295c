"""A backend's metadata for one agent. Cards are built from it."""

from msgspec import Struct

from bridge.protocol.caller import AgentRef
from bridge.protocol.media_types import ALL_MEDIA_TYPES


class Skill(Struct, frozen=True):
    id: str
    name: str
    description: str
    tags: tuple[str, ...] = ()


class AgentInfo(Struct, frozen=True):
    ref: AgentRef
    name: str
    description: str
    skills: tuple[Skill, ...] = ()
    # The core sets this from `Backend.get_input_modes`.
    input_modes: tuple[str, ...] = ALL_MEDIA_TYPES
    output_modes: tuple[str, ...] = ALL_MEDIA_TYPES
    # The backend's own limits, by name, for the extended card.
    limits: tuple[tuple[str, int], ...] = ()
