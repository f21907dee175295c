"""The benchmark's command line."""

import gc
import json
import resource
import signal
import textwrap
from pathlib import Path

import click
import uvloop

from tests.bench import report
from tests.bench.chart import draw_chart
from tests.bench.environment import IMPLEMENTATIONS
from tests.bench.peers.install import PEERS
from tests.bench.row import run_row
from tests.bench.rows import blocking, chunks, console, delay, events, footprint, scale_out, stored, streams
from tests.bench.soak import run_soak
from tests.bench.wide import authentication, bindings, clients, plugin

TARGETS = (
    blocking.BLOCKING,
    delay.NEWER,
    delay.OLDER,
    chunks.CHUNKS,
    streams.OPEN_STREAMS,
    events.ONE_READER,
    events.MANY_READERS,
    stored.STORED,
    footprint.LARGE_REQUEST,
    footprint.COLD_START,
    blocking.POSTGRES,
    scale_out.DISTANT,
    scale_out.REMOTE,
    scale_out.POOLS,
)
WIDE = (
    bindings.BINDINGS,
    bindings.WEBHOOKS,
    authentication.AUTHENTICATION,
    plugin.PUBLISH,
    clients.COMMANDS,
    clients.TOOLS,
)
CHOICES = {"targets": TARGETS, "wide": WIDE} | {
    row.name: (row,) for row in TARGETS + WIDE + (console.CONSOLE,)
}
# A garbage collection in this process would distort the timing of a server.
OBJECTS_PER_COLLECTION = 1_000_000

FILE = click.Path(dir_okay=False, path_type=Path)
json_option = click.option("--json", "saved", type=FILE, help="Save the results here")


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@click.option("-r", "--row", "rows", type=click.Choice(list(CHOICES)), multiple=True, default=["targets"])
@click.option(
    "-i",
    "--implementation",
    "chosen",
    type=click.Choice(IMPLEMENTATIONS),
    multiple=True,
    default=IMPLEMENTATIONS,
)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option(
    "--seconds", type=click.FloatRange(0.5), default=2.0, help="Scales how long each trial is timed"
)
@json_option
@click.pass_context
def main(context, rows, chosen, rounds, seconds, saved):
    """Time the bridge beside servers on the official A2A SDKs, against a simulated Hub. Linux only.

    Repeat --row and --implementation to pick several. A wrong answer fails the run; a missed target does not.
    """
    # Either signal then stops the processes that were started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.freeze()
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    if context.invoked_subcommand:
        return
    excluded = set(IMPLEMENTATIONS) - set(chosen)
    plan = {
        row: [name for name in row.implementations if name not in excluded]
        for key in rows
        for row in CHOICES[key]
    }
    peers = [peer for peer in PEERS if any(peer in names for names in plan.values())]
    record = {
        "method": report.METHOD,
        "about": report.describe_environment(peers),
        "rounds": rounds,
        "rows": [],
    }
    click.echo(textwrap.fill(report.METHOD, 110))
    for name, text in record["about"].items():
        click.echo(f"  {name}: {text}")
    for row, implementations in plan.items():
        if implementations:
            record["rows"].append(uvloop.run(run_row(row, implementations, rounds, seconds)))
            click.echo(report.format_row(record["rows"][-1]))
            _save_record(saved, record)
    click.echo(report.format_summary(record["rows"]))
    context.exit(any(row["failures"] for row in record["rows"]))


@main.command("soak")
@click.argument("minutes", type=click.FloatRange(0.1))
@json_option
def soak_command(minutes, saved):
    """Run mixed traffic for MINUTES, and report the trend of memory, descriptors and database size."""
    record, passed = uvloop.run(run_soak(minutes))
    _save_record(saved, record)
    raise SystemExit(0 if passed else "The soak failed")


@main.command()
@click.argument("results", type=click.File())
@click.argument("svg", type=FILE)
def chart(results, svg):
    """Draw saved RESULTS as one SVG."""
    svg.write_text(draw_chart(json.load(results)))


def _save_record(path, record):
    if path:
        path.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(prog_name="python -m tests.bench")
