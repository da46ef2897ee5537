"""The evidence on disk: one directory for each alert, within limits of total size and of age."""

import json
import math
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import soundfile
import structlog

from dronewatch.config.outputs import EvidenceConfig
from dronewatch.errors import OutputError, PermanentDeliveryError, format_os_error
from dronewatch.messages import OutputHealth, Sensor
from dronewatch.outputs.evidence.record import FILE_NAMES, SAMPLE_FILE_NAMES, EvidenceRecord, PacketRecord, write_record
from dronewatch.outputs.evidence.spectrogram_images import create_fft_plans
from dronewatch.outputs.queued_writer import QueuedWriter
from dronewatch.sources.formats.sigmf_reader import META_SUFFIX

ALERT_ID_PATTERN = re.compile(r"[0-9a-f]{32}")
_DIRECTORY_NAME = "evidence"
_STAGING_PREFIX = ".dronewatch-partial-"
_DIRECTORY_MODE = 0o750
_FILE_MODE = 0o640
_MIN_FREE_BYTES = 100 << 20  # reserved for the history, and for everything else on the disk
_PRUNE_INTERVAL_S = 3600.0
_SECONDS_PER_DAY = 86_400
_PREPARE_TIMEOUT_S = 60.0
# Limits on the unwritten records: four of the largest, or many small ones.
_MAX_PENDING_BYTES = 128 << 20
_MAX_PENDING_COUNT = 256
_DROP_ERROR_DURATION_S = 60.0  # the health report shows an error for this long after a record is dropped

_Record = EvidenceRecord | PacketRecord

log = structlog.get_logger()


class _StoredEvidence(NamedTuple):
    """One alert's directory. These sort oldest first."""

    modified_s: float
    alert_id: str
    files: list[os.DirEntry[str]]


class EvidenceArchive(QueuedWriter[Callable[[], None]]):
    """Writes files that only the node's user and group can read. Each queued item is a job for the writer's thread."""

    def __init__(self, state_directory: Path, limits: EvidenceConfig) -> None:
        super().__init__("evidence")
        self._directory = state_directory / _DIRECTORY_NAME
        self._limits = limits
        # By alert id and either sensor or link type, oldest first.
        self._pending_records: dict[tuple[str, str], _Record] = {}
        self._pending_lock = threading.Lock()
        self._last_pruned_s = -math.inf
        self._last_dropped_s = -math.inf

    def set_limits(self, limits: EvidenceConfig) -> None:
        if limits != self._limits:
            self._limits = limits
            self._last_pruned_s = -math.inf

    def schedule_pruning(self) -> None:
        """Queue a pruning job if one is due. Call this regularly, so that evidence expires when none is being added."""
        if time.monotonic() - self._last_pruned_s >= _PRUNE_INTERVAL_S and not self.pending_count:
            self._last_pruned_s = time.monotonic()
            self.enqueue_item(self._prune_evidence)

    def prepare_source(self, sensor: Sensor, sample_rate: float) -> None:
        """Create the FFT plans for a source's spectrograms now, so that no planning happens while the source runs."""
        self.enqueue_item(partial(create_fft_plans, sensor, sample_rate))
        self.wait_until_empty(_PREPARE_TIMEOUT_S)

    def enqueue_record(self, record: _Record) -> None:
        """Queue `record`, replacing an unwritten record of the same files. A full queue drops its oldest."""
        key = (record.alert_id, record.link_type if isinstance(record, PacketRecord) else record.sensor)
        with self._pending_lock:
            has_job = key in self._pending_records
            self._pending_records[key] = record
            while self._exceeds_pending_limits():
                self._pop_oldest_record()
                self.counts["lost"] += 1
                self._last_dropped_s = time.monotonic()
        if not has_job:
            self.enqueue_item(self._save_oldest_record)

    def get_health(self) -> OutputHealth:
        health = super().get_health()
        if health.error or time.monotonic() - self._last_dropped_s > _DROP_ERROR_DURATION_S:
            return health
        return health.model_copy(update={"error": "evidence arrived faster than the disk could write"})

    def deliver_item(self, item: Callable[[], None]) -> None:
        try:
            self._directory.mkdir(_DIRECTORY_MODE, exist_ok=True)
            item()
        except (OSError, soundfile.SoundFileError) as error:
            raise PermanentDeliveryError(format_os_error(error)) from None

    def _exceeds_pending_limits(self) -> bool:
        if len(self._pending_records) > _MAX_PENDING_COUNT:
            return True
        return sum(record.byte_count for record in self._pending_records.values()) > _MAX_PENDING_BYTES

    def _pop_oldest_record(self) -> _Record:
        return self._pending_records.pop(next(iter(self._pending_records)))

    def _save_oldest_record(self) -> None:
        with self._pending_lock:
            if not self._pending_records:
                return
            record = self._pop_oldest_record()
        if record.byte_count > self._limits.max_mb * 1e6:
            raise PermanentDeliveryError("an alert's evidence is larger than max_mb")
        self._prune_evidence(reserved_bytes=record.byte_count)
        if shutil.disk_usage(self._directory).free - record.byte_count < _MIN_FREE_BYTES:
            raise PermanentDeliveryError("the disk is full")
        self._write_files(record)
        self._prune_evidence()

    def _write_files(self, record: _Record) -> None:
        """Write to a staging directory, and then rename each file, so that readers never find a partial one."""
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=self._directory) as staging_name:
            staging_directory = Path(staging_name)
            write_record(record, staging_directory)
            alert_directory = self._directory / record.alert_id
            alert_directory.mkdir(_DIRECTORY_MODE, exist_ok=True)
            # In this order SigMF data precedes its metadata, which then never describes samples that are absent.
            for path in sorted(staging_directory.iterdir()):
                path.chmod(_FILE_MODE)
                path.replace(alert_directory / path.name)

    def _prune_evidence(self, reserved_bytes: int = 0) -> None:
        """Remove the oldest evidence until the remainder, with `reserved_bytes`, is within the limits."""
        if not self._limits.max_mb:  # zero disables new evidence, and is not a request to delete the existing files
            return
        self._remove_staging_directories()
        stored_evidence = self._list_stored_evidence()
        excess_bytes = reserved_bytes - self._limits.max_mb * 1e6
        excess_bytes += sum(file.stat().st_size for evidence in stored_evidence for file in evidence.files)
        min_modified_s = time.time() - _SECONDS_PER_DAY * self._limits.max_days
        for evidence in sorted(stored_evidence):
            if excess_bytes <= 0 and evidence.modified_s >= min_modified_s:
                break
            log.info("evidence removed", id=evidence.alert_id, limit="max_mb" if excess_bytes > 0 else "max_days")
            for file in evidence.files:
                excess_bytes -= file.stat().st_size
                Path(file).unlink()
            with suppress(OSError):  # the directory also contains the user's own files
                (self._directory / evidence.alert_id).rmdir()
            self.counts["removed"] += 1

    def _remove_staging_directories(self) -> None:
        """Remove the staging directories that a crash has left."""
        for entry in os.scandir(self._directory):
            if entry.name.startswith(_STAGING_PREFIX) and entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path)

    def _list_stored_evidence(self) -> list[_StoredEvidence]:
        """List only regular files with FILE_NAMES in directories named by alert id. Any other file is the user's."""
        stored_evidence = []
        for entry in os.scandir(self._directory):
            if ALERT_ID_PATTERN.fullmatch(entry.name) and entry.is_dir(follow_symlinks=False):
                files = [
                    file
                    for file in os.scandir(entry)
                    if file.name in FILE_NAMES and file.is_file(follow_symlinks=False)
                ]
                if files:
                    stored_evidence.append(_StoredEvidence(entry.stat().st_mtime, entry.name, files))
        return stored_evidence


def list_evidence_files(state_directory: Path, alert_id: str) -> list[Path]:
    """Return those of an alert's files that exist and that this user can read."""
    alert_directory = state_directory / _DIRECTORY_NAME / alert_id
    paths = (alert_directory / name for name in FILE_NAMES)
    return [path for path in paths if os.access(path, os.R_OK)]


def copy_evidence(state_directory: Path, alert_id: str, class_directory: Path) -> list[Path]:
    """Copy an alert's recordings, label its bursts with the name of `class_directory`, and return the new paths.

    The copies have the same restricted permissions as the originals, because audio can be private.
    """
    all_paths = list_evidence_files(state_directory, alert_id)
    paths = [path for path in all_paths if path.name in SAMPLE_FILE_NAMES]
    if not paths and any(path.suffix == ".pcap" for path in all_paths):
        raise OutputError(f"the evidence for alert {alert_id} is decoded frames, and training needs samples")
    if not paths:
        raise OutputError(f"no evidence is kept for alert {alert_id}, or this user cannot read the files")
    contents_by_copy = {}
    try:
        for path in paths:
            contents = path.read_bytes()
            if path.suffix == META_SUFFIX:
                contents = _relabel_annotations(contents, class_directory.name)
            copy_path = class_directory / f"{alert_id}{path.suffix}"
            if copy_path.exists() and copy_path.read_bytes() != contents:
                raise OutputError(f"{copy_path} already exists and differs; remove that copy to file the alert again")
            contents_by_copy[copy_path] = contents
        class_directory.mkdir(parents=True, exist_ok=True)
        for copy_path, contents in contents_by_copy.items():
            copy_path.touch(_FILE_MODE)
            copy_path.write_bytes(contents)
    except OSError as error:
        raise OutputError(f"cannot write to {class_directory}: {format_os_error(error)}") from None
    return list(contents_by_copy)


def _relabel_annotations(metadata: bytes, label: str) -> bytes:
    fields = json.loads(metadata)
    fields["annotations"] = [annotation | {"core:label": label} for annotation in fields["annotations"]]
    return json.dumps(fields, indent=1).encode()
