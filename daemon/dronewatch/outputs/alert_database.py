"""The alert history in SQLite: one row for each alert, merged from all of the alert's messages."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from dronewatch.errors import OutputError, format_os_error
from dronewatch.messages import Alert, Kind, Level, Origin, Timestamp

FILE_NAME = "history.sqlite"
FORMAT_VERSION = 1
_EMPTY_DATABASE_VERSION = 0
_CREATE_SCHEMA = f"""
BEGIN;
CREATE TABLE alerts (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, started_s REAL NOT NULL, is_open INTEGER NOT NULL,
    label TEXT NOT NULL, kind TEXT NOT NULL, level TEXT NOT NULL, origin TEXT NOT NULL, serial TEXT COLLATE NOCASE,
    entry TEXT NOT NULL
);
CREATE INDEX facts ON alerts (number, started_s, label, kind, level, origin, serial);
CREATE INDEX open ON alerts (number) WHERE is_open;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# `entry` is read as bytes, because sqlite3 fails a whole query if one text value is not UTF-8.
_SELECT_ROWS = "SELECT number, CAST(entry AS BLOB) FROM alerts"
_UPSERT_ROW = """
INSERT INTO alerts VALUES (NULL, :id, :started_s, :is_open, :label, :kind, :level, :origin, :serial, :entry)
ON CONFLICT (id) DO UPDATE SET (is_open, label, kind, level, origin, serial, entry)
    = (:is_open, :label, :kind, :level, :origin, :serial, :entry)
"""
_VALIDATED_ROW_COUNT = 1000  # this many of the newest rows are parsed on opening, to report damage
# The SQL conditions of those query fields that are not a test for equality with the column of the same name.
_QUERY_CONDITIONS = {
    "since": "started_s >= ?",
    "until": "started_s < ?",
    "before": "number < ?",
    "id": "instr(id, ?) = 1",
    # Without the test, one damaged row would fail the query.
    "operator_id": (
        "CASE WHEN json_valid(entry) THEN json_extract(entry, '$.identity.operator_id') END = ? COLLATE NOCASE"
    ),
}
# The fields that keep their stored values when a confirmed alert falls back to `possible`.
_CLASSIFICATION_FIELDS = {"level", "kind", "label", "reason", "confidence", "related"}


class StoredAlert(Alert):
    """An alert's latest message, with its highest level and the latest measurements of every sensor."""

    number: int = 0  # increases with each alert, regardless of the system clock
    started: Timestamp
    interrupted: bool = False  # the node crashed or lost power, and `time` is that of the last message
    ignored_by: str | None = None  # the name of the rule that suppressed publication


_UtcTime = Annotated[datetime, AfterValidator(lambda time: datetime.fromtimestamp(time.timestamp(), UTC))]


class AlertQuery(BaseModel, frozen=True):
    since: _UtcTime | None = None
    until: _UtcTime | None = None
    label: str | None = None
    kind: Kind | None = None
    level: Level | None = None
    origin: Origin | None = None
    serial: str | None = None  # or the registration of an aircraft that sends no serial number
    operator_id: str | None = None
    before: Annotated[int, Field(ge=0, lt=2**63)] | None = None  # an exclusive upper bound on `StoredAlert.number`
    id: str | None = None  # an id, or a prefix of one


class AlertDatabase:
    """The writing connection, for use by one thread at a time. Opening it ends the alerts that a crash left open.

    A row that cannot be parsed is left unchanged, and listed in `damaged_numbers`.
    """

    def __init__(self, state_directory: Path) -> None:
        self.damaged_numbers: list[int] = []
        self._connection = sqlite3.connect(state_directory / FILE_NAME, check_same_thread=False)
        try:
            version = _read_format_version(self._connection, state_directory)
            # A commit then survives a crash of the process immediately, and a power loss after `checkpoint_log`.
            self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            if version == _EMPTY_DATABASE_VERSION:
                self._connection.executescript(_CREATE_SCHEMA)
            self._recover_rows()
        except BaseException:
            self._connection.close()
            raise

    def record_alert(self, alert: Alert, ignored_by: str | None = None) -> None:
        """Insert a row for `alert`, or merge `alert` into the row with the same id."""
        row = self._connection.execute(f"{_SELECT_ROWS} WHERE id = ?", (alert.id,)).fetchone()
        previous = _parse_row(*row) if row else None
        fields = dict(alert) | {"started": alert.time, "ignored_by": ignored_by}
        if previous:
            fields |= _merge_fields(previous, alert)
        self._write_row(StoredAlert(**fields))

    def checkpoint_log(self) -> None:
        """Synchronise the write-ahead log to the disk, without waiting for readers."""
        self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        """Leave WAL mode, so that a user without write access to the directory can still read the file."""
        with closing(self._connection), suppress(sqlite3.Error):
            self._connection.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE")

    def _recover_rows(self) -> None:
        """Mark open alerts as interrupted, and list the damaged rows among the open and the newest ones."""
        rows = dict(self._connection.execute(f"{_SELECT_ROWS} WHERE is_open"))
        rows.update(self._connection.execute(f"{_SELECT_ROWS} ORDER BY number DESC LIMIT {_VALIDATED_ROW_COUNT}"))
        for number, entry_json in sorted(rows.items()):
            alert = _parse_row(number, entry_json)
            if alert is None:
                self.damaged_numbers.append(number)
            elif alert.state != "end":
                self._write_row(alert.model_copy(update={"state": "end", "expires": alert.time, "interrupted": True}))

    def _write_row(self, alert: StoredAlert) -> None:
        columns = {
            "id": alert.id,
            "started_s": alert.started.timestamp(),
            "is_open": alert.state != "end",
            "label": alert.label,
            "kind": alert.kind,
            "level": alert.level,
            "origin": alert.origin,
            "serial": alert.identity and (alert.identity.serial or alert.identity.registration),
            "entry": alert.model_dump_json(exclude={"number"}),
        }
        with self._connection:
            self._connection.execute(_UPSERT_ROW, columns)


def _merge_fields(previous: StoredAlert, alert: Alert) -> dict[str, Any]:
    """Return the fields to store in place of those of `alert`, so that no information in `previous` is lost."""
    fields: dict[str, Any] = {
        "started": previous.started,
        "sensors": sorted({*previous.sensors, *alert.sensors}, reverse=True),
        "rf": alert.rf or previous.rf,
        "acoustic": alert.acoustic or previous.acoustic,
        "identity": alert.identity or previous.identity,
    }
    if previous.level == "confirmed" and alert.level != "confirmed":
        fields |= previous.model_dump(include=_CLASSIFICATION_FIELDS)
    if previous.identity and alert.identity:  # the last position is kept after it has expired
        fields["identity"] = previous.identity.model_copy(update=alert.identity.model_dump(exclude_none=True))
    return fields


def read_history(
    state_directory: Path, query: AlertQuery, limit: int | None = None, on_damaged: Callable[[int], None] | None = None
) -> Iterator[StoredAlert]:
    """Yield up to `limit` matching alerts, newest first. The node may be running.

    `on_damaged` receives the number of each row that cannot be parsed.
    """
    alert_count = 0
    for number, entry_json in _read_rows(state_directory, query):
        if alert := _parse_row(number, entry_json):
            yield alert
            alert_count += 1
            if alert_count == limit:
                return
        elif on_damaged:
            on_damaged(number)


def _read_rows(state_directory: Path, query: AlertQuery) -> Iterator[tuple[int, bytes]]:
    filters = query.model_dump(include=set(AlertQuery.model_fields), exclude_none=True)
    parameters = [value.timestamp() if isinstance(value, datetime) else value for value in filters.values()]
    condition = " AND ".join(_QUERY_CONDITIONS.get(name, f"{name} = ?") for name in filters) or "1"
    statement = f"{_SELECT_ROWS} INDEXED BY facts WHERE {condition} ORDER BY number DESC"
    path = state_directory.absolute() / FILE_NAME
    try:
        path.stat()  # SQLite's own error would not state why the file cannot be opened
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
            if _read_format_version(connection, state_directory) != _EMPTY_DATABASE_VERSION:
                yield from connection.execute(statement, parameters)
    except (OSError, sqlite3.Error) as error:
        raise OutputError(f"cannot read {path}: {format_os_error(error)}") from None


def _parse_row(number: int, entry_json: bytes) -> StoredAlert | None:
    try:
        return StoredAlert.model_validate_json(entry_json).model_copy(update={"number": number})
    except ValidationError:
        return None


def _read_format_version(connection: sqlite3.Connection, state_directory: Path) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise OutputError(f"{state_directory / FILE_NAME} has format {version}; upgrade dronewatch to use this file")
    return version
