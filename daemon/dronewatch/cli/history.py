"""`dronewatch history` and `dronewatch file`."""

import csv
import re
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dronewatch.cli.console import print_status
from dronewatch.cli.options import JsonOption, OptionalConfigOption
from dronewatch.errors import InputError

if TYPE_CHECKING:
    from dronewatch.outputs.alert_database import StoredAlert

# A dot selects a field of a nested object.
CSV_COLUMNS = (
    "id",
    "started",
    "time",
    "state",
    "label",
    "kind",
    "level",
    "origin",
    "sensors",
    "confidence",
    "known",
    "interrupted",
    "node",
    "source",
    "reason",
    "rf.center_hz",
    "rf.bandwidth_hz",
    "rf.snr_db",
    "acoustic.drone_score",
    "identity.serial",
    "identity.model",
    "identity.latitude",
    "identity.longitude",
    "identity.height_m",
    "identity.operator_latitude",
    "identity.operator_longitude",
    "ignored_by",
    "rf.rssi_dbm",
    "identity.protocol",
    "identity.manufacturer",
    "identity.registration",
    "identity.operator_id",
    "identity.status",
    "identity.altitude_m",
    "identity.home_latitude",
    "identity.home_longitude",
    "identity.description",
    "identity.network_name",
)
_SERVICE_STATE_DIRECTORY = Path("/var/lib/dronewatch")
_AGE_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGE_PATTERN = r"(?P<value>\d{1,4}(?:\.\d+)?) ?(?P<unit>[mhdw])"
_LOCAL_TIME_PATTERN = r"(?P<day>today|yesterday)? *(?:(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d))?)?"
_FORMULA_PREFIX_PATTERN = r"\s*[=+\-@]|[\t\r]"

_StateDirectoryOption = Annotated[
    Path | None,
    typer.Option(
        "--state-dir", metavar="DIR", help=f"An alternative to --config. Default: {_SERVICE_STATE_DIRECTORY}."
    ),
]


def _parse_time(text: str) -> datetime:
    """Parse an age, an ISO 8601 time, `now`, `today` or `yesterday` with an optional time, or a time of day."""
    normalised_text = text.strip().lower()
    now = datetime.now()
    if age := re.fullmatch(_AGE_PATTERN, normalised_text):
        return datetime.now(UTC) - timedelta(**{_AGE_UNITS[age["unit"]]: float(age["value"])})
    try:
        if normalised_text == "now":
            return now.astimezone()
        if normalised_text and (match := re.fullmatch(_LOCAL_TIME_PATTERN, normalised_text)):
            hour, minute, second = (int(match[field] or 0) for field in ("hour", "minute", "second"))
            local_time = now.replace(hour=hour, minute=minute, second=second, microsecond=0)
            # A time without a day means its most recent occurrence.
            if match["day"] == "yesterday" or (match["day"] is None and local_time > now):
                local_time -= timedelta(days=1)
            return local_time.astimezone()
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            f"'{text}' is not a time; examples are 24h, 7d, 22:00, yesterday and '2027-01-02 18:00'"
        ) from None


def print_history(
    config_path: OptionalConfigOption = None,
    state_directory: _StateDirectoryOption = None,
    since: Annotated[
        datetime | None,
        typer.Option(
            "--since", parser=_parse_time, metavar="WHEN", help="Such as 24h, 7d, 22:00, yesterday or a date."
        ),
    ] = None,
    until: Annotated[datetime | None, typer.Option("--until", parser=_parse_time, metavar="WHEN")] = None,
    label: Annotated[str | None, typer.Option("--label")] = None,
    kind: Annotated[str | None, typer.Option("--kind", metavar="aircraft|controller")] = None,
    level: Annotated[str | None, typer.Option("--level", metavar="possible|confirmed")] = None,
    origin: Annotated[str | None, typer.Option("--origin", metavar="live|replay|simulated|test")] = None,
    serial: Annotated[str | None, typer.Option("--serial")] = None,
    operator_id: Annotated[str | None, typer.Option("--operator-id", metavar="ID")] = None,
    limit: Annotated[int | None, typer.Option("--limit", min=1, max=2**62, help="Default: no limit.")] = None,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
) -> None:
    """Print a node's stored alerts, newest first."""
    from dronewatch.config.fields import validate_model
    from dronewatch.outputs.alert_database import AlertQuery, read_history

    if as_json and as_csv:
        raise InputError("give either --json or --csv")
    if since and until and since > until:
        raise InputError(f"--since ({since.astimezone():%F %T}) is after --until ({until.astimezone():%F %T})")
    state_directory = _resolve_state_directory(config_path, state_directory)
    filters = {
        "since": since,
        "until": until,
        "label": label,
        "kind": kind,
        "level": level,
        "origin": origin,
        "serial": serial,
        "operator_id": operator_id,
    }
    alerts = read_history(state_directory, validate_model(AlertQuery, filters, "history"), limit, _warn_of_damaged_row)
    csv_writer = csv.writer(sys.stdout)
    if as_csv:
        csv_writer.writerow(CSV_COLUMNS)
    has_match = False
    for alert in alerts:
        has_match = True
        if as_csv:
            csv_writer.writerow(_create_csv_row(alert))
        elif as_json:
            print(alert.model_dump_json())
        else:
            print(_format_stored_alert(alert))
    if not has_match:
        print_status("No stored alert matches.")


def copy_alert_evidence(
    id_prefix: Annotated[str, typer.Argument(metavar="ID", help="An alert's id, or a unique prefix of the id.")],
    class_name: Annotated[str, typer.Argument(metavar="CLASS", help="The true class; `background` never alerts.")],
    dataset_directory: Annotated[Path, typer.Argument(metavar="DIR", help="The directory that `train` will read.")],
    config_path: OptionalConfigOption = None,
    state_directory: _StateDirectoryOption = None,
) -> None:
    """Copy an alert's evidence into a class directory, for `train`."""
    from dronewatch.outputs.alert_database import AlertQuery, read_history
    from dronewatch.outputs.evidence.archive import copy_evidence

    if class_name.startswith(".") or not class_name.strip() or "/" in class_name or not class_name.isprintable():
        raise InputError(f"CLASS {class_name!r} is not a valid directory name; choose a plain name for the class")
    state_directory = _resolve_state_directory(config_path, state_directory)
    alerts = list(read_history(state_directory, AlertQuery(id=id_prefix.lower()), limit=2))
    if len(alerts) != 1:
        raise InputError(f"{'more than one' if alerts else 'no'} alert has an id that begins with '{id_prefix}'")
    for path in copy_evidence(state_directory, alerts[0].id, dataset_directory / class_name):
        print(f"Wrote {path}")


def _resolve_state_directory(config_path: Path | None, state_directory: Path | None) -> Path:
    if state_directory and config_path:
        raise InputError("give either --config or --state-dir")
    if config_path is None:
        return state_directory or _SERVICE_STATE_DIRECTORY

    from dronewatch.cli.partial_config import load_node_config

    configured_directory = load_node_config(config_path).state_dir
    if configured_directory is None:
        raise InputError(f"{config_path} has no state_dir under [node], so the node stores no history")
    return configured_directory


def _warn_of_damaged_row(row_number: int) -> None:
    print_status(f"warning: history row {row_number} is damaged, and is not shown")


def _format_stored_alert(alert: "StoredAlert") -> str:
    from dronewatch.outputs.formatting import escape_control_characters, format_message

    duration = f"{(alert.time - alert.started).total_seconds():.0f} s" if alert.state == "end" else "open"
    # The text of a new alert has all of the details.
    text = format_message(alert.model_copy(update={"state": "new"})).removeprefix("NEW").lstrip()
    if alert.ignored_by:
        text = escape_control_characters(f"(ignored by {alert.ignored_by}) ") + text
    if alert.origin != "live":
        text = f"[{alert.origin}] {text}"
    return f"{alert.started.astimezone():%F %T} {alert.id[:8]} {duration:>6}  {text}"


def _create_csv_row(alert: "StoredAlert") -> list[Any]:
    """Return the values of `CSV_COLUMNS`. Text that a spreadsheet would evaluate as a formula is prefixed with `'`."""
    fields = alert.model_dump(mode="json")
    fields["sensors"] = " ".join(alert.sensors)
    row = []
    for column in CSV_COLUMNS:
        field_name, _, nested_name = column.partition(".")
        value = (fields[field_name] or {}).get(nested_name) if nested_name else fields[field_name]
        is_formula = isinstance(value, str) and re.match(_FORMULA_PREFIX_PATTERN, value)
        row.append(f"'{value}" if is_formula else value)
    return row
