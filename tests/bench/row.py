"""What a row of the benchmark is, and how it is run."""

import asyncio
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.bench.environment import BRIDGE, IMPLEMENTATIONS, Environment
from tests.bench.wire import WrongAnswer

# An implementation that exceeds this timeout fails its row, and the run continues.
TRIAL_TIMEOUT = 300


class Target(NamedTuple):
    text: str
    # A function of `medians[implementation][measure]`. Raises KeyError if that one was not run.
    figure: Callable
    at_most: float | None = None
    at_least: float | None = None

    def evaluate_medians(self, medians):
        bound = f"at most {self.at_most:.4g}" if self.at_least is None else f"at least {self.at_least:.3g}"
        result = {"text": self.text, "bound": bound}
        try:
            figure = self.figure(medians)
        except KeyError:
            return result | {"figure": None, "met": None}
        met = figure <= self.at_most if self.at_least is None else figure >= self.at_least
        return result | {"figure": figure, "met": met}


def make_peer_ratio(measure, *others, best=min):
    """Return a function that divides the bridge's `measure` by the best value among `others`."""
    return lambda medians: medians[BRIDGE][measure] / best(medians[other][measure] for other in others)


def make_baseline_ratio(measure, baseline):
    return lambda medians: medians[BRIDGE][measure] / medians[BRIDGE][baseline]


def make_measure_getter(measure):
    return lambda medians: medians[BRIDGE][measure]


class Row(NamedTuple):
    name: str
    title: str
    # async (environment, implementation, seconds, *prepared) -> {"measure (unit)": value}
    trial: Callable
    implementations: tuple = IMPLEMENTATIONS
    targets: tuple = ()
    # async (environment) -> a value that is passed to every trial
    prepare: Callable | None = None
    # The measure that the chart shows, if any, and which way is better.
    charted: tuple | None = None


async def run_row(row, implementations, rounds, seconds):
    """Return the row's record. Each round runs every implementation, in a rotating order."""
    figures, failures, started = {name: {} for name in implementations}, [], time.monotonic()
    with Environment() as shared:
        prepared = [await row.prepare(shared)] if row.prepare else []
        for number in range(rounds):
            first = number % len(implementations)
            for name in implementations[first:] + implementations[:first]:
                try:
                    with Environment() as environment:
                        measurements = await asyncio.wait_for(
                            row.trial(environment, name, seconds, *prepared), TRIAL_TIMEOUT
                        )
                except (WrongAnswer, OSError) as error:
                    failures.append(f"{name}, round {number + 1}: {error!r}")
                    continue
                for measure, value in measurements.items():
                    figures[name].setdefault(measure, []).append(value)
    medians = {
        name: {measure: statistics.median(values) for measure, values in measures.items()}
        for name, measures in figures.items()
    }
    return {
        "name": row.name,
        "title": row.title,
        "seconds": round(time.monotonic() - started),
        "figures": figures,
        "targets": [target.evaluate_medians(medians) for target in row.targets],
        "failures": failures,
        "charted": row.charted,
    }
