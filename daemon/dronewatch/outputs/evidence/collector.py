"""Selection of the samples that are saved as the evidence for each alert."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from weakref import ReferenceType, ref

from dronewatch.outputs.evidence.archive import EvidenceArchive
from dronewatch.outputs.evidence.packet_collector import PacketCollector
from dronewatch.outputs.evidence.pcap_records import PCAP_FORMATS
from dronewatch.outputs.evidence.pretrigger_buffer import PretriggerBuffer
from dronewatch.outputs.evidence.record import EvidenceRecord
from dronewatch.results import AcceptedDetection, BurstSpan, Detection, SourceContext
from dronewatch.sources.base import CaptureSegment, SampleBlock

# The bursts to save, so that a replay raises the alert again: for detections that are based on a pulse train, and
# for those that are based on a single burst.
_TRAIN_BURST_COUNT = 32
_SINGLE_BURST_COUNT = 3
_MAX_IQ_BYTES = 32 << 20  # for one alert
_MAX_SAVE_COUNT = 12  # for one alert; every save rewrites its files
# A replay estimates the noise floor from the margin on each side of a burst: the burst's duration, within these limits.
_MIN_MARGIN_S = 2e-3
_MAX_MARGIN_S = 30e-3
_BURST_ONSET_S = 1e-5  # a burst is saved only if this first part of it is still buffered
# Audio is saved at the first detection, and again at one that is _AUDIO_POSTTRIGGER_S later, within the tolerance.
_AUDIO_PRETRIGGER_S = 6.0
_AUDIO_POSTTRIGGER_S = 4.0
_AUDIO_POSTTRIGGER_TOLERANCE_S = 1.0
_FUSED_DURATION_S = 4.0


@dataclass
class _BurstEvidence:
    """The IQ that has been collected for one alert, all from one receiver in one sample format.

    Times are in the source time of the first burst. Source time restarts when the receiver is reopened, which also
    replaces its buffer, and adding `time_shift_s` then converts the current source time.
    """

    source_name: str
    sample_rate: float
    bytes_per_s: float
    clock_offset_s: float
    buffer_reference: ReferenceType[PretriggerBuffer]
    time_shift_s: float = 0.0
    blocks: list[SampleBlock] = field(default_factory=list)
    spans: list[BurstSpan] = field(default_factory=list)
    end_s: float = 0.0  # of the last block
    save_count: int = 0

    def is_compatible(self, source_name: str, buffer: PretriggerBuffer) -> bool:
        has_same_format = buffer.sample_rate == self.sample_rate and buffer.bytes_per_s == self.bytes_per_s
        return source_name == self.source_name and has_same_format


@dataclass
class _AlertEvidence:
    alert_id: str
    is_saved: bool = False
    bursts: _BurstEvidence | None = None
    first_audio_detection_s: float | None = None
    is_audio_complete: bool = False


class _SourceProgress(NamedTuple):
    context: SourceContext
    end_s: float  # of the source's latest epoch


class EvidenceCollector:
    """Extracts samples from the pretrigger buffers on the calling thread. The archive writes them on its own thread."""

    def __init__(self, archive: EvidenceArchive) -> None:
        self._archive = archive
        self._packet_collector = PacketCollector(archive)
        self._buffers: dict[str, PretriggerBuffer] = {}  # by source name
        self._progress: dict[str, _SourceProgress] = {}  # by source name
        self._alerts: dict[str, _AlertEvidence] = {}  # by alert id

    def attach_source(self, name: str, buffer: PretriggerBuffer) -> None:
        self._buffers[name] = buffer

    def detach_source(self, name: str) -> None:
        self._buffers.pop(name, None)
        self._progress.pop(name, None)

    def add_detections(
        self, context: SourceContext, end_s: float, accepted_detections: Sequence[AcceptedDetection]
    ) -> None:
        """Collect evidence for the epoch that ends at `end_s`. Call this for epochs without detections too.

        A Wi-Fi or Bluetooth frame is saved without samples, which would include other people's traffic.
        """
        sample_detections = []
        for accepted in accepted_detections:
            packet = accepted.detection.packet
            if packet and packet.link_type in PCAP_FORMATS:
                self._packet_collector.add_packet(accepted, packet, context, end_s)
            else:
                sample_detections.append(accepted)
        self._packet_collector.save_due_alerts()
        if context.name not in self._buffers:
            return
        self._progress[context.name] = _SourceProgress(context, end_s)
        for accepted in sample_detections:
            evidence = self._alerts.setdefault(accepted.alert_id, _AlertEvidence(accepted.alert_id))
            if accepted.detection.is_fused:
                self._collect_fused(evidence, accepted.detection, context)
            elif "acoustic" in accepted.detection.sensors:
                self._collect_audio(evidence, accepted.detection, context)
            else:
                self._collect_bursts(evidence, accepted.detection, context)

    def open_alert(self, alert_id: str) -> None:
        """Record that an alert has been published. It is idempotent."""
        self._packet_collector.open_alert(alert_id)

    def end_alert(self, alert_id: str) -> None:
        has_frames = self._packet_collector.end_alert(alert_id)
        evidence = self._alerts.pop(alert_id, None)
        if evidence and not (evidence.is_saved or has_frames):
            self._archive.counts["alerts_without_samples"] += 1

    def _collect_bursts(self, evidence: _AlertEvidence, detection: Detection, context: SourceContext) -> None:
        buffer = self._buffers[context.name]
        if evidence.bursts is None or not evidence.bursts.blocks:
            evidence.bursts = _BurstEvidence(
                context.name, buffer.sample_rate, buffer.bytes_per_s, context.clock_offset_s, ref(buffer)
            )
        bursts = evidence.bursts
        target_count = _TRAIN_BURST_COUNT if len(detection.spans) > 1 else _SINGLE_BURST_COUNT
        missing_count = target_count - len(bursts.spans)
        if missing_count <= 0 or bursts.save_count == _MAX_SAVE_COUNT or not bursts.is_compatible(context.name, buffer):
            return
        if bursts.buffer_reference() is not buffer:
            bursts.buffer_reference = ref(buffer)
            bursts.time_shift_s = context.clock_offset_s - bursts.clock_offset_s

        newest_spans = sorted(detection.spans, reverse=True)[:missing_count]
        spans, intervals_s = _select_bursts(newest_spans, bursts, buffer)
        blocks = buffer.extract_blocks(intervals_s)
        if not blocks:
            return
        for block in blocks:
            segment = CaptureSegment(block.segment.start_s + bursts.time_shift_s, block.segment.center_hz)
            bursts.blocks.append(SampleBlock(block.samples.copy(), segment))  # a view would retain the whole block
        bursts.spans += [span._replace(start_s=span.start_s + bursts.time_shift_s) for span in spans]
        bursts.end_s = bursts.blocks[-1].segment.start_s + len(blocks[-1].samples) / buffer.sample_rate
        bursts.save_count += 1
        self._save_blocks(evidence, detection, context.name, bursts.blocks, bursts.spans, bursts.time_shift_s)

    def _collect_audio(self, evidence: _AlertEvidence, detection: Detection, context: SourceContext) -> None:
        if evidence.first_audio_detection_s is None:
            evidence.first_audio_detection_s = detection.offset_s
        else:
            elapsed_s = detection.offset_s - evidence.first_audio_detection_s
            is_due = _AUDIO_POSTTRIGGER_S <= elapsed_s <= _AUDIO_POSTTRIGGER_S + _AUDIO_POSTTRIGGER_TOLERANCE_S
            if evidence.is_audio_complete or not is_due:
                return
            evidence.is_audio_complete = True
        interval_s = (evidence.first_audio_detection_s - _AUDIO_PRETRIGGER_S, detection.offset_s)
        self._save_blocks(evidence, detection, context.name, self._buffers[context.name].extract_blocks([interval_s]))

    def _collect_fused(self, evidence: _AlertEvidence, detection: Detection, context: SourceContext) -> None:
        """Save the same interval of the audio and of a receiver that covers the signal: no single burst is decisive."""
        if evidence.first_audio_detection_s is not None or detection.signal is None:
            return
        evidence.first_audio_detection_s = detection.offset_s
        evidence.is_audio_complete = True
        start_s = detection.offset_s - _FUSED_DURATION_S
        audio_blocks = self._buffers[context.name].extract_blocks([(start_s, detection.offset_s)])
        self._save_blocks(evidence, detection, context.name, audio_blocks)
        for name, progress in self._progress.items():
            buffer = self._buffers[name]
            if buffer.sensor != "rf":
                continue
            time_shift_s = context.clock_offset_s - progress.context.clock_offset_s
            blocks = buffer.extract_blocks([(start_s + time_shift_s, detection.offset_s + time_shift_s)])
            offsets_hz = [abs(detection.signal.center_hz - (block.segment.center_hz or 0)) for block in blocks]
            if any(offset_hz <= buffer.sample_rate / 2 for offset_hz in offsets_hz):
                self._save_blocks(evidence, detection, name, blocks)
                return

    def _save_blocks(
        self,
        evidence: _AlertEvidence,
        detection: Detection,
        source_name: str,
        blocks: Sequence[SampleBlock],
        spans: Sequence[BurstSpan] = (),
        time_shift_s: float = 0.0,
    ) -> None:
        if not blocks:
            return
        progress = self._progress[source_name]
        buffer = self._buffers[source_name]
        evidence.is_saved = True
        record = EvidenceRecord(
            alert_id=evidence.alert_id,
            detection=detection,
            origin=progress.context.origin,
            sensor=buffer.sensor,
            sample_rate=buffer.sample_rate,
            source_start_time=datetime.now(UTC) - timedelta(seconds=progress.end_s + time_shift_s),
            blocks=list(blocks),
            spans=list(spans),
        )
        self._archive.enqueue_record(record)


def _select_bursts(
    newest_spans: Sequence[BurstSpan], collected: _BurstEvidence, buffer: PretriggerBuffer
) -> tuple[list[BurstSpan], list[tuple[float, float]]]:
    """Return the bursts to add to `collected`, and a disjoint interval with margins for each, both oldest first.

    `newest_spans` is newest first. Selection ends at a burst that is already collected, is no longer buffered, or
    would exceed _MAX_IQ_BYTES.
    """
    collected_end_s = collected.end_s - collected.time_shift_s
    remaining_s = (_MAX_IQ_BYTES - sum(block.samples.nbytes for block in collected.blocks)) / buffer.bytes_per_s
    spans = []
    intervals_s = []
    next_start_s = math.inf
    for span in newest_spans:
        margin_s = min(max(span.duration_s, _MIN_MARGIN_S), _MAX_MARGIN_S)
        start_s = max(span.start_s - margin_s, collected_end_s)
        end_s = min(span.start_s + span.duration_s + margin_s, next_start_s)
        remaining_s -= end_s - start_s
        if span.start_s < collected_end_s or remaining_s < 0:
            break
        if not buffer.extract_blocks([(span.start_s, span.start_s + _BURST_ONSET_S)]):
            break
        spans.append(span)
        intervals_s.append((start_s, end_s))
        next_start_s = start_s
    return spans[::-1], intervals_s[::-1]
