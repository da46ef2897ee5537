"""A recording of any supported format, as a source."""

import tarfile
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from operator import attrgetter
from os import PathLike, fsdecode

import numpy as np
import soundfile
import soxr

from dronewatch.dsp.arrays import Array
from dronewatch.dsp.sample_formats import FORMATS, get_offset_and_scale
from dronewatch.errors import RecordingError, escape_surrogates
from dronewatch.messages import Origin, Sensor
from dronewatch.sources.base import CaptureSegment, SampleBlock
from dronewatch.sources.formats.compression import STDIN_NAME
from dronewatch.sources.formats.description import Overrides, describe_recording, list_warnings
from dronewatch.sources.formats.file_names import describe_ambiguity
from dronewatch.sources.formats.format_detection import read_file_layout
from dronewatch.sources.formats.layout import FileLayout
from dronewatch.sources.formats.read_errors import translate_read_errors
from dronewatch.sources.validation import validate_sample_format, validate_sample_rate

# No ADC has more than 32 bits. A larger value is corrupt, and its power would overflow.
_MAX_SAMPLE_VALUE = 2.0**33
_CORRUPT_FILE_ERRORS = (soundfile.SoundFileError, tarfile.TarError, zipfile.BadZipFile)
# One period of exp(-j pi n / 2), as I and Q. It shifts the spectrum down by a quarter of the sample rate.
_QUARTER_RATE_PHASORS = np.array([[1, 0], [0, -1], [-1, 0], [0, 1]], np.float32)


class Recording:
    """Streams a file in constant memory. The arguments override the file's name and metadata.

    With `keeps_real_samples`, real samples are not converted to IQ: they are returned in one channel, at any rate.

    `description` states how the file is read, and where each value came from. `warnings` are the problems that are
    known on opening, each starting with `name`; those found while reading are in `counts`.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        sample_format: str | None = None,
        sample_rate: float | None = None,
        center_hz: float | None = None,
        loop: bool = False,
        sensor: Sensor | None = None,
        keeps_real_samples: bool = False,
    ) -> None:
        file_name = fsdecode(path)
        self.name = escape_surrogates(file_name)
        self.counts: Counter[str] = Counter()
        self._is_looping = loop
        if sensor is None and center_hz is not None:
            sensor = "rf"
        with self._translate_errors():
            if sample_format:
                sample_format = validate_sample_format(sample_format)
            layout = read_file_layout(None if file_name == STDIN_NAME else file_name, sample_format, sensor)
            self._stored_rate = _choose_stored_rate(layout, sample_rate, keeps_real_samples=keeps_real_samples)
        self._layout = layout
        self._converts_to_iq = not (layout.is_complex or keeps_real_samples)
        self.sensor: Sensor = "acoustic" if layout.audio_channel_count else "rf"
        self.origin: Origin = "simulated" if layout.is_simulated else "replay"
        self.channel_count = layout.audio_channel_count or (2 if layout.is_complex or self._converts_to_iq else 1)
        self.sample_rate = self._stored_rate / 2 if self._converts_to_iq else self._stored_rate
        keeps_dtype = not (self._converts_to_iq or layout.audio_channel_count) and layout.dtype in FORMATS.values()
        self.dtype: np.dtype = layout.dtype if keeps_dtype else FORMATS["cf32"]
        self._centers_hz = self._list_segment_centers(center_hz)
        self.tunings_hz: Sequence[float] = sorted({hz for hz in self._centers_hz if hz})
        self.duration_s = _compute_duration_s(layout, self._stored_rate)
        overrides = Overrides(sample_format, sample_rate, center_hz)
        self.description: str = escape_surrogates(describe_recording(layout, overrides, self.duration_s))
        self.warnings: list[str] = [f"{self.name}: {warning}" for warning in list_warnings(layout, overrides)]

    def read_blocks(self, block_size: int) -> Iterator[SampleBlock]:
        """Yield the samples in order. Source time continues through gaps, and through repetitions when looping."""
        with self._translate_errors():
            blocks = self._read_stored_blocks(block_size)
            yield from _convert_real_to_iq(blocks) if self._converts_to_iq else blocks

    def close(self) -> None:
        """Do nothing: the file is open only while `read_blocks` runs."""

    def read_annotations(self) -> object:
        """Return the SigMF annotations, not validated."""
        with self._translate_errors():
            return self._layout.read_annotations() or ()

    def get_times_s(self, sample_indices: Array) -> Array:
        """Return the source times of `sample_indices`, which are numbered as in the annotations."""
        segments = self._layout.segments
        stored_indices = sample_indices - self._layout.first_sample_index
        segment_ends = np.cumsum([segment.sample_count or 0 for segment in segments])
        cumulative_gaps = np.cumsum([segment.gap_samples for segment in segments])
        segment_indices = np.searchsorted(segment_ends[:-1], stored_indices, "right")
        times_s: Array = (stored_indices + cumulative_gaps[segment_indices]) / self._stored_rate
        return times_s

    def _list_segment_centers(self, override_hz: float | None) -> list[float | None]:
        # Real samples span 0 to half the rate, so their IQ is centred a quarter of the rate higher.
        shift_hz = self._stored_rate / 4 if self._converts_to_iq else 0.0
        stored_hz = (segment.center_hz if override_hz is None else override_hz for segment in self._layout.segments)
        return [None if hz is None else hz + shift_hz for hz in stored_hz]

    def _read_stored_blocks(self, block_size: int) -> Iterator[SampleBlock]:
        sample_index = 0
        segment = None
        while True:
            previous_index = None
            for index, frames in self._layout.read_frames(block_size, self.counts):
                file_segment = self._layout.segments[index]
                center_hz = self._centers_hz[index]
                gap_samples = file_segment.gap_samples if index != previous_index else 0
                if gap_samples:
                    self.counts[file_segment.gap_count_key] += gap_samples
                    sample_index += gap_samples
                if segment is None or gap_samples or center_hz != segment.center_hz:
                    segment = CaptureSegment(sample_index / self._stored_rate, center_hz)
                yield SampleBlock(self._convert_frames(frames), segment)
                sample_index += len(frames)
                previous_index = index
            if previous_index is None:
                raise RecordingError("the file contains no samples")
            if not self._is_looping:
                return

    def _convert_frames(self, frames: Array) -> Array:
        """Return `frames` as `dtype`. Samples that are not finite, or are out of range, are set to zero."""
        if frames.dtype.kind == "f":
            if not (frames.min() > -_MAX_SAMPLE_VALUE and frames.max() < _MAX_SAMPLE_VALUE):
                is_valid = (np.abs(frames) < _MAX_SAMPLE_VALUE).all(axis=1, keepdims=True)
                self.counts["invalid_samples"] += int(np.sum(~is_valid))
                frames = np.where(is_valid, frames, 0)
        elif frames.dtype != self.dtype:
            offset, scale = get_offset_and_scale(frames.dtype)
            frames = (frames - offset) * scale
        return frames.astype(self.dtype, copy=False)

    def _translate_errors(self) -> AbstractContextManager[None]:
        return translate_read_errors(self.name, *_CORRUPT_FILE_ERRORS)


def _choose_stored_rate(layout: FileLayout, override: float | None, *, keeps_real_samples: bool) -> float:
    """Return the rate of the samples in the file. The rate of audio cannot be overridden."""
    sample_rate = layout.sample_rate if override is None or layout.audio_channel_count else override
    if sample_rate is None and layout.name_metadata.sample_rates:
        raise RecordingError(f"{describe_ambiguity(layout.name_metadata.sample_rates, 'S/s')}; give --sample-rate")
    if sample_rate and keeps_real_samples and not layout.is_complex:
        return sample_rate
    return validate_sample_rate(sample_rate)


def _compute_duration_s(layout: FileLayout, stored_rate: float) -> float | None:
    """Return the duration including gaps, or None if the length of a segment is not known."""
    total_samples = 0
    for segment in layout.segments:
        if segment.sample_count is None:
            return None
        total_samples += segment.gap_samples + segment.sample_count
    return total_samples / stored_rate


def _convert_real_to_iq(blocks: Iterator[SampleBlock]) -> Iterator[SampleBlock]:
    """Shift the band from 0 to half the rate down by a quarter of the rate, and decimate by two."""
    for segment, segment_blocks in groupby(blocks, attrgetter("segment")):
        decimator = soxr.ResampleStream(in_rate=2, out_rate=1, num_channels=2)
        sample_index = 0
        for block in segment_blocks:
            phasors = _QUARTER_RATE_PHASORS[(sample_index + np.arange(len(block.samples))) & 3]
            sample_index += len(block.samples)
            yield SampleBlock(decimator.resample_chunk(block.samples * phasors), segment)
        yield SampleBlock(decimator.resample_chunk(np.empty((0, 2), np.float32), last=True), segment)
