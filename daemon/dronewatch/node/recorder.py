"""Recording of a source to SigMF or WAV. The file is valid at every moment."""

import math
import time
import wave
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from dronewatch.errors import DeviceError, OutputError
from dronewatch.messages import Origin
from dronewatch.node.capture import SampleCapture
from dronewatch.sources.base import CaptureSegment, SampleBlock, Source
from dronewatch.sources.formats.sigmf_reader import SIMULATOR_RECORDER
from dronewatch.sources.formats.sigmf_writer import SigmfWriter, get_pair_paths
from dronewatch.sources.tuner import TRANSFER_SAMPLES

_BLOCK_DURATION_S = 0.02
_STALL_TIMEOUT_S = 3.0
_CLOSE_TIMEOUT_S = 1.0
_MIN_METADATA_INTERVAL_S = 1.0
_MAX_WAV_BYTES = (1 << 32) - (1 << 20)  # the header's 32-bit size, less a margin for one block
_WAV_SAMPLE_BYTES = 3
_WAV_FULL_SCALE = 2**23


def resolve_output_path(path: Path, *, is_audio: bool) -> Path:
    """Return the WAV or SigMF metadata path for `path`. Raise OutputError if a recording would replace a file."""
    wav_path = path if path.suffix.lower() == ".wav" else Path(f"{path}.wav")
    output_paths = (wav_path,) if is_audio else get_pair_paths(path)
    for output_path in output_paths:
        if output_path.exists():
            raise OutputError(f"{output_path} already exists; choose another name")
    return output_paths[0]


class Recorder:
    """Capture runs on its own thread, so the ring buffer absorbs half a second of disk latency."""

    def __init__(self, source: Source, origin: Origin) -> None:
        self.recorded_s = 0.0
        self._source = source
        self._origin = origin
        self._write_size = max(1, round(_BLOCK_DURATION_S * source.sample_rate))
        is_live = origin == "live"
        # A whole transfer is read at once, because its arrival time gives the time of its last sample only.
        block_size = max(self._write_size, TRANSFER_SAMPLES) if is_live and source.sensor == "rf" else self._write_size
        self._capture = SampleCapture(
            source, block_size=block_size, epoch_samples=self._write_size, is_paced=False, is_lossless=not is_live
        )

    @property
    def counts(self) -> Counter[str]:
        return self._capture.counts

    def stop(self) -> None:
        self._capture.stop()

    def record_file(self, path: Path, duration_s: float) -> None:
        """Record for `duration_s`, or until stopped. A source's error is raised after the file is closed."""
        write_blocks = self._write_wav if self._source.sensor == "acoustic" else self._write_sigmf
        self._capture.start()
        try:
            write_blocks(path, self._read_blocks(duration_s))
        except OSError as error:
            raise OutputError(f"cannot write {path}: {error.strerror}") from None
        finally:
            self.stop()
            self._capture.thread.join(_CLOSE_TIMEOUT_S)
        if self._capture.error:
            raise self._capture.error

    def _read_blocks(self, duration_s: float) -> Iterator[SampleBlock]:
        sample_rate = self._source.sample_rate
        written_count = 0
        while (remaining_count := duration_s * sample_rate - written_count) >= 1:
            sample_count = int(min(self._write_size, remaining_count))
            try:
                block = self._capture.buffer.read(sample_count, timeout_s=_STALL_TIMEOUT_S)
            except TimeoutError:
                raise DeviceError(f"read timed out: no samples within {_STALL_TIMEOUT_S:g} s") from None
            if block is None:
                return
            yield block
            written_count += len(block.samples)
            self.recorded_s = written_count / sample_rate

    def _write_sigmf(self, path: Path, blocks: Iterable[SampleBlock]) -> None:
        source = self._source
        fields = {"core:recorder": SIMULATOR_RECORDER if self._origin == "simulated" else "dronewatch record"}
        is_metadata_stale = False
        last_save_s = -math.inf
        with closing(SigmfWriter(path, sample_rate=source.sample_rate, dtype=source.dtype, fields=fields)) as writer:
            for block in blocks:
                is_metadata_stale |= writer.write_block(block, self._compute_start_time(block.segment))
                if is_metadata_stale and time.monotonic() - last_save_s > _MIN_METADATA_INTERVAL_S:
                    writer.save_metadata()
                    is_metadata_stale = False
                    last_save_s = time.monotonic()

    def _compute_start_time(self, segment: CaptureSegment) -> datetime:
        """Return the capture time of the first sample of `segment`, or the current time if it is not live."""
        age_s = time.monotonic() - self._capture.time_origin_s - segment.start_s if self._origin == "live" else 0.0
        return datetime.now(UTC) - timedelta(seconds=age_s)

    def _write_wav(self, path: Path, blocks: Iterable[SampleBlock]) -> None:
        """Write 24-bit PCM. The standard library's writer updates the header after every block."""
        with path.open("wb") as file, wave.open(file, "wb") as writer:
            writer.setnchannels(self._source.channel_count)
            writer.setsampwidth(_WAV_SAMPLE_BYTES)
            writer.setframerate(round(self._source.sample_rate))
            for block in blocks:
                if file.tell() > _MAX_WAV_BYTES:
                    raise OutputError(f"{path} has reached the limit of a WAV file, 4 GB; the file is valid")
                integers = np.clip(block.samples * _WAV_FULL_SCALE, -_WAV_FULL_SCALE, _WAV_FULL_SCALE - 1).astype("<i4")
                writer.writeframes(integers.reshape(-1, 1).view(np.uint8)[:, :_WAV_SAMPLE_BYTES].tobytes())
