"""Headerless IQ files, described by the names that recorders give them."""

import re
from functools import partial
from pathlib import Path

from dronewatch.dsp.sample_formats import FORMATS
from dronewatch.errors import RecordingError
from dronewatch.sources.formats.compression import (
    SIGNATURE_BYTES,
    detect_compression,
    open_file_or_stdin,
    open_samples,
    strip_compression_suffix,
)
from dronewatch.sources.formats.file_names import GQRX_PATTERN, parse_file_name
from dronewatch.sources.formats.layout import FileLayout, FileSegment, count_frames, create_binary_reader, read_header

_FORMATS_BY_SUFFIX = {f".{name}": name for name in FORMATS} | {
    ".cfile": "cf32",
    ".fc32": "cf32",
    # Universal Radio Hacker counts the bits of I and Q together.
    ".complex": "cf32",
    ".complex16u": "cu8",
    ".complex16s": "cs8",
    ".complex32s": "cs16",
}
# The suffix .s16 is IQ only in gamutRF's file names. Elsewhere it is real-valued audio.
_GAMUTRF_PATTERN = re.compile(r"_\d+hz_\d+sps\.(s|c?i)16$", re.IGNORECASE)


def infer_sample_format(path: Path) -> str | None:
    """Return the sample format that the name of `path` gives, or None."""
    path = strip_compression_suffix(path)
    if _GAMUTRF_PATTERN.search(path.name):
        return "cs16"
    return _FORMATS_BY_SUFFIX.get(path.suffix.lower(), "cf32" if GQRX_PATTERN.search(path.name) else None)


def read_raw_layout(path: Path | None, sample_format: str | None) -> FileLayout:
    """Describe a headerless file, which may be compressed, or standard input if `path` is None."""
    open_stream = partial(open_samples, partial(open_file_or_stdin, path))
    compression = byte_count = None
    if path and path.is_file():
        with open_stream():  # rejects an archive or text before any advice about --format
            compression = detect_compression(read_header(path, SIGNATURE_BYTES))
        byte_count = None if compression else path.stat().st_size
    sample_format = sample_format or (infer_sample_format(path) if path else None)
    if sample_format is None:
        raise RecordingError(
            "the sample format is not known; for raw IQ give --format cu8 (rtl_sdr), cs8 (hackrf_transfer), cs16 or "
            "cf32; audio needs a standard suffix, such as .wav or .m4a"
        )
    dtype = FORMATS[sample_format]
    name_metadata = parse_file_name(path.name if path else "")
    frame_count = None if byte_count is None else count_frames(byte_count, 2 * dtype.itemsize)
    segments = (FileSegment(frame_count, name_metadata.center_hz),)
    return FileLayout(
        read_frames=create_binary_reader(open_stream, segments, dtype=dtype, values_per_frame=2),
        dtype=dtype,
        segments=segments,
        sample_rate=name_metadata.sample_rate,
        encoding=f"{sample_format} in {compression}" if compression else sample_format,
        metadata_source="the file name",
        name_metadata=name_metadata,
    )
