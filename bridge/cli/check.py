"""The `check` command."""

from functools import partial

import click

from bridge.app.installation_check import Report, run_checks
from bridge.cli import runtime
from bridge.cli.config_file import config_option, create_config_manager, standalone_option

_STATUS_COLORS = {"ok": "green", "note": "yellow", "FAIL": "red"}


@click.command("check")
@config_option
@standalone_option
def check_installation(path: str | None, standalone: bool) -> None:
    """Test the settings, keys, database, Hub sign-in and projects. It exits with 1 if any fails."""
    report = Report(_print_result)
    with report.capture_errors("settings"):
        manager = create_config_manager(path, standalone)
        runtime.run(partial(run_checks, report, manager))
    if report.failed_subjects:
        raise click.ClickException(f"these failed: {', '.join(sorted(report.failed_subjects))}")
    click.echo("No check failed.")


def _print_result(status: str, subject: str, text: str) -> None:
    click.echo(f"{click.style(f'{status:<4}', _STATUS_COLORS[status])}  {subject}: {text}")
