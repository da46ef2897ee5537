"""The samples or frames that are evidence for an alert, and the files that they are written to."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime, timedelta
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from dronewatch.messages import Origin, Sensor
from dronewatch.outputs.evidence.pcap_records import PCAP_FORMATS, write_pcap
from dronewatch.outputs.evidence.spectrogram_images import AnnotatedBurst, draw_audio_spectrogram, draw_rf_spectrogram
from dronewatch.results import BurstSpan, Detection
from dronewatch.sources.base import SampleBlock
from dronewatch.sources.formats.sigmf_reader import SIMULATOR_RECORDER
from dronewatch.sources.formats.sigmf_writer import SigmfWriter, create_annotation

SAMPLE_FILE_NAMES = ("sound.wav", "radio.sigmf-meta", "radio.sigmf-data")
FILE_NAMES = (
    "radio.png",
    "sound.png",
    *SAMPLE_FILE_NAMES,
    *(pcap_format.file_name for pcap_format in PCAP_FORMATS.values()),
)
_SIGMF_EXTENSION = {"name": "dronewatch", "version": "1.0.0", "optional": True}


class EvidenceRecord(NamedTuple):
    """A record replaces any earlier record of the same alert and sensor."""

    alert_id: str
    detection: Detection
    origin: Origin
    sensor: Sensor
    sample_rate: float
    source_start_time: datetime  # the UTC time at which source time was zero
    blocks: list[SampleBlock]  # each with a segment of its own
    spans: list[BurstSpan]  # the bursts to annotate

    @property
    def byte_count(self) -> int:
        return sum(block.samples.nbytes for block in self.blocks)


class PacketRecord(NamedTuple):
    """A record replaces any earlier record of the same alert and link type."""

    alert_id: str
    link_type: str
    frames: list[tuple[float, bytes]]  # each with its Unix time, encoded as PCAP_FORMATS specifies
    byte_count: int


def write_record(record: EvidenceRecord | PacketRecord, directory: Path) -> None:
    """Write the frames of `record`, or its samples and their spectrogram, with names from FILE_NAMES."""
    if isinstance(record, PacketRecord):
        file_name, pcap_link_type, _ = PCAP_FORMATS[record.link_type]
        write_pcap(directory / file_name, pcap_link_type, sorted(record.frames, key=itemgetter(0)))
    elif record.sensor == "rf":
        _write_rf_files(record, directory)
    else:
        _write_audio_files(record, directory)


def _write_audio_files(record: EvidenceRecord, directory: Path) -> None:
    samples = np.concatenate([block.samples for block in record.blocks])
    samples = samples / max(1.0, float(np.abs(samples).max()))  # PCM would clip beyond full scale
    soundfile.write(directory / "sound.wav", samples, round(record.sample_rate), "PCM_24")
    draw_audio_spectrogram(samples, record.sample_rate).save(directory / "sound.png")


def _write_rf_files(record: EvidenceRecord, directory: Path) -> None:
    description = f"Evidence for alert {record.alert_id}: {record.detection.reason}. Annotations are model-labelled."
    fields = {
        "core:recorder": SIMULATOR_RECORDER if record.origin == "simulated" else "dronewatch",
        "core:description": description,
        "core:extensions": [_SIGMF_EXTENSION],
    }
    captures = list(_merge_contiguous_blocks(record.blocks, record.sample_rate))
    bursts: list[AnnotatedBurst] = []
    writer = SigmfWriter(
        directory / "radio", sample_rate=record.sample_rate, dtype=captures[0].samples.dtype, fields=fields
    )
    with closing(writer):
        for capture in captures:
            bursts += _locate_bursts(record, capture, capture_start=writer.sample_count)
            writer.write_block(capture, record.source_start_time + timedelta(seconds=capture.segment.start_s))
        for burst in bursts:
            band_hz = (burst.span.center_hz - burst.span.width_hz / 2, burst.span.center_hz + burst.span.width_hz / 2)
            writer.annotations.append(
                create_annotation(
                    burst.sample_start, burst.sample_count, band_hz, record.detection.label, "model-labelled"
                )
            )
    draw_rf_spectrogram(captures, record.sample_rate, bursts).save(directory / "radio.png")


def _locate_bursts(record: EvidenceRecord, capture: SampleBlock, capture_start: int) -> list[AnnotatedBurst]:
    """Return the bursts whose midpoints are in `capture`, which starts at sample `capture_start` of the file."""
    capture_duration_s = len(capture.samples) / record.sample_rate
    bursts = []
    for span in record.spans:
        offset_s = span.start_s - capture.segment.start_s
        if -span.duration_s / 2 <= offset_s < capture_duration_s - span.duration_s / 2:
            offset_samples = max(0, round(offset_s * record.sample_rate))
            sample_count = min(round(span.duration_s * record.sample_rate), len(capture.samples) - offset_samples)
            bursts.append(AnnotatedBurst(capture_start + offset_samples, sample_count, span))
    return bursts


def _merge_contiguous_blocks(blocks: Sequence[SampleBlock], sample_rate: float) -> Iterator[SampleBlock]:
    """Yield one block for each run of blocks that have the same tuning and no gap between them."""
    runs = [[blocks[0]]]
    for block in blocks[1:]:
        previous = runs[-1][-1]
        gap_samples = (block.segment.start_s - previous.segment.start_s) * sample_rate - len(previous.samples)
        if abs(gap_samples) > 0.5 or block.segment.center_hz != previous.segment.center_hz:
            runs.append([])
        runs[-1].append(block)
    for run in runs:
        yield SampleBlock(np.concatenate([block.samples for block in run]), run[0].segment)
