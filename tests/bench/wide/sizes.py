"""The inputs that the wide rows share."""

from tests.bench.calls import make_unique_text
from tests.bench.load import US

_WORDS = 'Größe: 12 °C, "quoted" \\ 東京 ✓ and plain words.\n'
# The large one is near the most that a Hub carries.
HUB_TEXTS = {"small": make_unique_text, "large": lambda: make_unique_text(_WORDS * 300)}
# For the scripted backend.
MEGABYTE_TEXT = _WORDS * (1_000_000 // len(_WORDS.encode()))


def format_cost(label, load):
    return {f"{label}: CPU (us)": load.cpu_per_call * US}
