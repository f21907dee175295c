"""Behavior differences between Hub versions."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True, kw_only=True)
class Profile:
    """The defaults match the oldest Hub. Features were added independently, so any field can be replaced."""

    name: str
    project_terms: tuple[str, ...] = ("grove",)  # the first is used in topics, filters and bodies
    idle_activity: str = "idle"

    send_scope: str = "agent:attach"
    lifecycle_scope: str = "agent:attach"
    only_owner_sends: bool = True
    verifies_users: bool = False
    authorizes_listings: bool = False
    shows_all_rows_to_managers: bool = False

    pages_with_cursors: bool = False
    returns_receipts: bool = False
    checks_phase: bool = False
    checks_content: bool = False
    has_conversations: bool = False
    stores_files: bool = False

    replaces_on_name_conflict: bool = True
    checks_templates: bool = False
    creates_by_project_slug: bool = False
    suspends: bool = False
    launches_async: bool = False

    fans_out: bool = False  # publishes the complete message to the plugin first, then stores it via a bus
    publishes_replies: bool = True
    sends_end_of_turn_to_owner: bool = True
    max_reply_characters: int | None = None
    rows_per_notification: int = 0
    redials_in_background: bool = False

    @property
    def project_term(self) -> str:
        return self.project_terms[0]


OLDER = Profile(name="older")  # April 2026

MIDDLE = replace(  # July 2026
    OLDER,
    name="middle",
    project_terms=("project", "grove"),
    idle_activity="working",
    shows_all_rows_to_managers=True,
    returns_receipts=True,
    checks_phase=True,
    replaces_on_name_conflict=False,
    suspends=True,
    fans_out=True,
    sends_end_of_turn_to_owner=False,
    max_reply_characters=2000,
    rows_per_notification=2,
)

NEWER = replace(  # since late September 2026
    MIDDLE,
    name="newer",
    project_terms=("project",),
    send_scope="agent:message",
    lifecycle_scope="agent:lifecycle",
    only_owner_sends=False,
    verifies_users=True,
    authorizes_listings=True,
    checks_templates=True,
    pages_with_cursors=True,
    checks_content=True,
    has_conversations=True,
    stores_files=True,
    creates_by_project_slug=True,
    launches_async=True,
    publishes_replies=False,
    max_reply_characters=16_000,
    rows_per_notification=1,
    redials_in_background=True,
)

PROFILES = {profile.name: profile for profile in (OLDER, MIDDLE, NEWER)}
