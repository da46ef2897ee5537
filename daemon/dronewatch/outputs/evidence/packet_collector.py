"""Selection of the frames that are saved as the evidence for each alert."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from dronewatch.outputs.evidence.archive import EvidenceArchive
from dronewatch.outputs.evidence.pcap_records import PCAP_FORMATS
from dronewatch.outputs.evidence.record import PacketRecord
from dronewatch.results import AcceptedDetection, Packet, SourceContext

MAX_PCAP_BYTES = 1 << 20  # of one file: about 20 minutes of a DJI aircraft's beacons
_RECORD_HEADER_SIZE = 16
# Frames are held for an alert that has not been raised yet, for twice as many addresses as the tracker lets wait.
_MAX_PENDING_ADDRESSES = 512
_MAX_PENDING_FRAMES = 64  # of one address: twice what it sends while it waits
_PENDING_TIMEOUT_S = 10.0
# Every save rewrites a file, so the interval between saves doubles, within these limits. The last is at the end.
_MIN_SAVE_INTERVAL_S = 1.0
_MAX_SAVE_INTERVAL_S = 30.0


class _PendingFrame(NamedTuple):
    alert_id: str
    packet: Packet
    unix_time_s: float


@dataclass
class _PcapContents:
    frames: list[tuple[float, bytes]] = field(default_factory=list)  # each with its Unix time
    byte_count: int = 0
    saved_count: int = 0


@dataclass
class _AlertFrames:
    contents: dict[str, _PcapContents] = field(default_factory=dict)  # by link type
    save_interval_s: float = _MIN_SAVE_INTERVAL_S
    next_save_s: float = -math.inf  # monotonic


class PacketCollector:
    """Keeps each alert's frames, from the first one that its addresses sent. Only a raised alert's are written."""

    def __init__(self, archive: EvidenceArchive) -> None:
        self._archive = archive
        self._alerts: dict[str, _AlertFrames] = {}  # the open ones, by id
        self._unsaved_ids: set[str] = set()
        self._pending_frames: dict[str | None, deque[_PendingFrame]] = {}  # by address, oldest first
        self._start_times_s: dict[str, tuple[SourceContext, float]] = {}  # the Unix time of each source's time 0

    def open_alert(self, alert_id: str) -> None:
        """Start to save the frames of a raised alert, including those that preceded it. It is idempotent."""
        if alert_id in self._alerts:
            return
        self._alerts[alert_id] = _AlertFrames()
        for address in [address for address, frames in self._pending_frames.items() if frames[-1].alert_id == alert_id]:
            self._claim_pending_frames(address, alert_id, self._pending_frames[address][-1].unix_time_s)
        self.save_due_alerts()

    def end_alert(self, alert_id: str) -> bool:
        """Save the remaining frames, and return whether the alert has any."""
        self._unsaved_ids.discard(alert_id)
        alert = self._alerts.pop(alert_id, None)
        if alert:
            self._save_alert(alert_id, alert)
        return bool(alert and alert.contents)

    def add_packet(self, accepted: AcceptedDetection, packet: Packet, context: SourceContext, end_s: float) -> None:
        """Add the packet of a detection in the epoch that ends at `end_s`. Its link type must be in PCAP_FORMATS."""
        detection, alert_id = accepted
        address = detection.frame.address if detection.frame else None
        unix_time_s = packet.unix_time_s
        if unix_time_s is None:
            unix_time_s = self._get_start_time_s(context, end_s) + packet.offset_s
        if alert_id in self._alerts:
            if address in self._pending_frames:
                self._claim_pending_frames(address, alert_id, unix_time_s)
            self._append_frame(alert_id, packet, unix_time_s)
            return
        if detection.serial:  # such a frame never waits, so its alert has ended; its address may have other aircraft
            self._archive.counts["frames_not_saved"] += 1
            return
        frames = self._pending_frames.setdefault(address, deque(maxlen=_MAX_PENDING_FRAMES))
        if len(frames) == _MAX_PENDING_FRAMES:
            self._archive.counts["frames_not_saved"] += 1
        frames.append(_PendingFrame(alert_id, packet, unix_time_s))
        if len(self._pending_frames) > _MAX_PENDING_ADDRESSES:
            self._archive.counts["frames_not_saved"] += len(self._pending_frames.pop(next(iter(self._pending_frames))))

    def save_due_alerts(self) -> None:
        now_s = time.monotonic()
        for alert_id in [alert_id for alert_id in self._unsaved_ids if now_s >= self._alerts[alert_id].next_save_s]:
            alert = self._alerts[alert_id]
            alert.next_save_s = now_s + alert.save_interval_s
            alert.save_interval_s = min(2 * alert.save_interval_s, _MAX_SAVE_INTERVAL_S)
            self._unsaved_ids.remove(alert_id)
            self._save_alert(alert_id, alert)

    def _get_start_time_s(self, context: SourceContext, end_s: float) -> float:
        """Return one time for as long as a source is open, so that the intervals between its frames are exact."""
        if context.name not in self._start_times_s or self._start_times_s[context.name][0] is not context:
            self._start_times_s[context.name] = (context, time.time() - end_s)
        return self._start_times_s[context.name][1]

    def _claim_pending_frames(self, address: str | None, alert_id: str, latest_s: float) -> None:
        for frame in self._pending_frames.pop(address):
            if abs(latest_s - frame.unix_time_s) <= _PENDING_TIMEOUT_S:
                self._append_frame(alert_id, frame.packet, frame.unix_time_s)
            else:
                self._archive.counts["frames_not_saved"] += 1

    def _append_frame(self, alert_id: str, packet: Packet, unix_time_s: float) -> None:
        contents = self._alerts[alert_id].contents.setdefault(packet.link_type, _PcapContents())
        if contents.byte_count >= MAX_PCAP_BYTES:
            self._archive.counts["frames_not_saved"] += 1
            return
        data = PCAP_FORMATS[packet.link_type].encode_packet(packet)
        contents.frames.append((unix_time_s, data))
        contents.byte_count += _RECORD_HEADER_SIZE + len(data)
        self._unsaved_ids.add(alert_id)

    def _save_alert(self, alert_id: str, alert: _AlertFrames) -> None:
        for link_type, contents in alert.contents.items():
            if len(contents.frames) > contents.saved_count:
                contents.saved_count = len(contents.frames)
                self._archive.enqueue_record(
                    PacketRecord(alert_id, link_type, contents.frames.copy(), contents.byte_count)
                )
