"""The current state that the page shows. The node's threads write it, and the web server's thread reads it."""

import base64
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dronewatch.config.outputs import NodeConfig
from dronewatch.dsp.arrays import Array
from dronewatch.messages import HEALTH_INTERVAL_S, Alert, Health
from dronewatch.outputs.capabilities import NodeCapabilities
from dronewatch.results import AudioSpectrum, BurstTable, Detection, EpochResult, SpectrogramBlock
from dronewatch.sources.base import PacketSource, Source

_MAX_ROW_COUNT = 320  # of a panel: slightly more than the page's waterfall shows
_MAX_TREND_LENGTH = 150
_MAX_BIN_COUNT = 256
_DYNAMIC_RANGE_DB = 20.0
# A row is the mean of a whole epoch, to which a short burst adds little, so the low end of the scale is expanded.
_GAMMA = 0.85
_MAX_BURST_MARKERS = 4  # for each row; the strongest bursts are marked
_AUDIO_TICK_COUNT = 5
_HEALTH_TIMEOUT_S = 3 * HEALTH_INTERVAL_S
_NO_COVERAGE_STATES = ("absent", "ended", "failed", "silent")


class _Row(NamedTuple):
    revision: int
    fields: dict[str, Any]


class _PendingSpectrum(NamedTuple):
    """An epoch's mean spectrum. It becomes a row when the epoch's result arrives."""

    end_s: float
    intensities: Array


@dataclass
class _Panel:
    """One source's waterfall or audio spectrogram. That of a packet source has no rows, and is not drawn."""

    source: Source | PacketSource
    id: int
    rows: deque[_Row] = field(default_factory=lambda: deque(maxlen=_MAX_ROW_COUNT))
    pending_spectra: deque[_PendingSpectrum] = field(default_factory=lambda: deque(maxlen=_MAX_ROW_COUNT))
    audio_axis: dict[str, Any] | None = None  # known from the first audio spectrum

    def add_spectrogram(self, block: SpectrogramBlock) -> None:
        if block.noise_power is None:
            return
        bin_count = min(_MAX_BIN_COUNT, block.power.shape[1])
        mean_power = block.power[::2].mean(axis=0).reshape(bin_count, -1).mean(axis=1)
        levels_db = 10 * np.log10(np.maximum(mean_power / block.noise_power, 1))
        self.pending_spectra.append(_PendingSpectrum(block.end_s, (levels_db / _DYNAMIC_RANGE_DB) ** _GAMMA))


@dataclass
class _OpenAlert:
    """An alert's latest message, and the recent values of its signal strength and its aircraft's position."""

    alert: Alert
    strengths_db: deque[float] = field(default_factory=lambda: deque(maxlen=_MAX_TREND_LENGTH))
    strength_unit: str = ""
    positions: deque[tuple[float, float | None]] = field(default_factory=lambda: deque(maxlen=_MAX_TREND_LENGTH))

    def add_message(self, alert: Alert) -> None:
        strength_db, unit = _get_strength(alert)
        if strength_db is not None:
            if unit != self.strength_unit:
                self.strengths_db.clear()
            self.strength_unit = unit
            self.strengths_db.append(strength_db)
        if alert.identity and alert.identity.latitude is not None:
            self.positions.append((alert.identity.latitude, alert.identity.longitude))
        self.alert = alert


class _Coverage(NamedTuple):
    panel_ids: list[int]
    detectable: list[str]
    undetectable: list[str]


class LiveState:
    """Needs no lock, because every shared container is either replaced whole or copied atomically before iteration."""

    def __init__(self, node: NodeConfig, capabilities: NodeCapabilities) -> None:
        self.health: Health | None = None
        self.alert_counts: Counter[str] = Counter()  # new alerts, by label
        self._health_received_s = 0.0
        self._open_alerts: dict[str, _OpenAlert] = {}  # by alert id
        self._panels: dict[str, _Panel] = {}  # by source name
        # Revisions start at the time in microseconds, so that they also increase across a restart of the node.
        self._revisions = itertools.count(time.time_ns() // 1000)
        self._history_revision = next(self._revisions)
        self.set_node(node, capabilities)

    def set_node(self, node: NodeConfig, capabilities: NodeCapabilities) -> None:
        self._node = node
        self._capabilities = capabilities
        self._cached_coverage: _Coverage | None = None
        # Prometheus misses the first increase of a series that starts at 1.
        for label in (*capabilities.labels, "test"):
            self.alert_counts.setdefault(label, 0)

    @property
    def open_alerts(self) -> list[Alert]:
        return [open_alert.alert for open_alert in self._open_alerts.values()]

    @property
    def is_healthy(self) -> bool:
        return self.health is not None and self.health.status == "ok" and not self._is_stale

    @property
    def _is_stale(self) -> bool:
        return self.health is not None and time.monotonic() - self._health_received_s > _HEALTH_TIMEOUT_S

    def attach_source(self, name: str, source: Source | PacketSource) -> Callable[[SpectrogramBlock], None]:
        """Add a panel for `source`, and return the callback that receives its spectrograms."""
        panel = _Panel(source, next(self._revisions))
        self._panels = self._panels | {name: panel}
        return panel.add_spectrogram

    def detach_source(self, name: str) -> None:
        self._panels = {other_name: panel for other_name, panel in self._panels.items() if other_name != name}

    def add_result(self, source_name: str, result: EpochResult, detections: Sequence[Detection]) -> None:
        panel = self._panels.get(source_name)
        if panel is None:
            return
        if spectrum := result.audio_spectrum:
            panel.audio_axis = panel.audio_axis or _create_audio_axis(spectrum)
            fields = {"intensities": _encode_intensities(spectrum.intensities), "score": round(spectrum.drone_score, 3)}
            panel.rows.append(_Row(next(self._revisions), fields))
        while panel.pending_spectra and panel.pending_spectra[0].end_s <= result.end_s:
            fields = {
                "intensities": _encode_intensities(panel.pending_spectra.popleft().intensities),
                "center_hz": result.center_hz,
                "bursts": _create_burst_markers(result.bursts) if result.bursts else [],
                "detections": _create_detection_markers(detections),
            }
            panel.rows.append(_Row(next(self._revisions), fields))

    def add_message(self, message: Alert | Health) -> None:
        if isinstance(message, Health):
            self._health_received_s = time.monotonic()
            self.health = message
            return
        if message.state != "update":
            self._history_revision = next(self._revisions)
        if message.state == "end":
            self._open_alerts = {
                alert_id: open_alert for alert_id, open_alert in self._open_alerts.items() if alert_id != message.id
            }
            return
        self.alert_counts[message.label] += message.state == "new"
        open_alert = self._open_alerts.get(message.id) or _OpenAlert(message)
        open_alert.add_message(message)
        self._open_alerts = self._open_alerts | {message.id: open_alert}

    def create_snapshot(self, after_revision: int) -> dict[str, Any]:
        """Return the body of `/api/live`. It includes only the rows that were added after `after_revision`."""
        revision = next(self._revisions)
        node = self._node
        panels = self._panels
        coverage = self._get_coverage(panels)
        return {
            "revision": revision,
            "history_revision": self._history_revision,
            "node": {"name": node.name, "latitude": node.latitude, "longitude": node.longitude},
            "health": self.health,
            "is_stale": self._is_stale,
            "alerts": [
                {
                    "alert": open_alert.alert,
                    "strengths_db": list(open_alert.strengths_db.copy()),
                    "strength_unit": open_alert.strength_unit,
                    "positions": list(open_alert.positions.copy()),
                }
                for open_alert in self._open_alerts.values()
            ],
            "detectable": coverage.detectable,
            "undetectable": coverage.undetectable,
            "panels": [
                {
                    "name": name,
                    "id": panel.id,
                    "sensor": panel.source.sensor,
                    "sample_rate": panel.source.sample_rate,
                    "tunings_hz": panel.source.tunings_hz,
                    "audio_axis": panel.audio_axis,
                    "rows": [row.fields for row in panel.rows.copy() if after_revision < row.revision < revision],
                }
                for name, panel in panels.items()
                if not isinstance(panel.source, PacketSource)
            ],
            "packet_sources": [name for name, panel in panels.items() if isinstance(panel.source, PacketSource)],
        }

    def _get_coverage(self, panels: dict[str, _Panel]) -> _Coverage:
        """Return the coverage of the sources that are delivering samples. It is cached until they change."""
        source_reports = self.health.sources if self.health else []
        excluded_names = {report.source for report in source_reports if report.state in _NO_COVERAGE_STATES}
        active_panels = [panel for name, panel in panels.items() if name not in excluded_names]
        panel_ids = [panel.id for panel in active_panels]
        coverage = self._cached_coverage
        if coverage is None or coverage.panel_ids != panel_ids:
            detectable, undetectable = self._capabilities.describe_coverage([panel.source for panel in active_panels])
            coverage = self._cached_coverage = _Coverage(panel_ids, detectable, undetectable)
        return coverage


def _get_strength(alert: Alert) -> tuple[float | None, str]:
    """Return the signal strength and its unit. An adapter reports a level in place of an SNR."""
    if alert.rf:
        return (alert.rf.rssi_dbm, "dBm") if alert.rf.snr_db is None else (alert.rf.snr_db, "dB")
    return alert.acoustic.level_dbfs if alert.acoustic else None, "dBFS"


def _create_audio_axis(spectrum: AudioSpectrum) -> dict[str, Any]:
    """Return the number of frequencies, and labels for evenly spaced points of that non-linear axis."""
    ticks_hz = np.quantile(spectrum.frequencies_hz, np.linspace(0, 1, _AUDIO_TICK_COUNT))
    return {"frequency_count": len(spectrum.frequencies_hz), "ticks_hz": np.round(ticks_hz, -1).tolist()}


def _create_burst_markers(bursts: BurstTable) -> list[dict[str, Any]]:
    strongest_indices = np.argsort(-bursts.measurements["snr"])[:_MAX_BURST_MARKERS]
    strongest = bursts.measurements[["center_hz", "width_hz", "family"]][strongest_indices].tolist()
    last_family = len(bursts.family_names) - 1
    return [
        _create_marker(center_hz, width_hz, bursts.family_names[min(family, last_family)])
        for center_hz, width_hz, family in strongest
    ]


def _create_detection_markers(detections: Sequence[Detection]) -> list[dict[str, Any]]:
    markers = []
    for detection in detections:
        if detection.spans:
            latest_span = max(detection.spans)
            markers.append(_create_marker(latest_span.center_hz, latest_span.width_hz, detection.label))
    return markers


def _create_marker(center_hz: float, width_hz: float, label: str) -> dict[str, Any]:
    return {"center_hz": round(center_hz), "width_hz": round(width_hz), "label": label}


def _encode_intensities(intensities: Array) -> str:
    """Return values in [0, 1] as one byte each, in Base64."""
    return base64.b64encode(np.clip(255 * intensities, 0, 255).astype(np.uint8).tobytes()).decode()
