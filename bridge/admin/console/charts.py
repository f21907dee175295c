"""The data of the overview's bar charts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bridge.admin.console.formatting import format_count, format_duration
from bridge.admin.model import SeriesPoint, Usage


class Bar(NamedTuple):
    started_at: int
    # From 0 to 1.
    height: float
    label: str


class Chart(NamedTuple):
    title: str
    tone: str
    summary: str
    peak_label: str
    bars: list[Bar]


def build_charts(series: Sequence[SeriesPoint]) -> list[Chart]:
    if not series:
        return []
    total = Usage(
        **{name: sum(getattr(point.usage, name) for point in series) for name in Usage.__struct_fields__}
    )

    def build_chart(
        title: str, tone: str, get_value: Callable[[Usage], float], format_value: Callable[[float], str]
    ) -> Chart:
        values = [get_value(point.usage) for point in series]
        peak = max(values)
        bars = [
            Bar(point.started_at, value / peak if peak else 0, format_value(value))
            for point, value in zip(series, values, strict=True)
        ]
        return Chart(title, tone, format_value(get_value(total)), format_value(peak), bars)

    return [
        build_chart("Completed tasks", "accent", lambda usage: usage.completed, format_count),
        build_chart("Mean queue wait", "warning", get_mean_wait, format_duration),
        build_chart("Failed tasks", "danger", lambda usage: usage.failed, format_count),
    ]


def get_mean_wait(usage: Usage) -> float:
    return usage.wait_ms / usage.started_turns if usage.started_turns else 0
