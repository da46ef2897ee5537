"""Selection of a recording's reader, by file name and signature."""

from pathlib import Path

from dronewatch.errors import RecordingError
from dronewatch.messages import Sensor
from dronewatch.sources.formats import audio_file, raw_iq, sdriq_file, sigmf_reader
from dronewatch.sources.formats.compression import strip_compression_suffix
from dronewatch.sources.formats.layout import FileLayout
from dronewatch.sources.formats.sigmf_reader import ARCHIVE_SUFFIXES, DATA_SUFFIX, META_SUFFIX, find_pair_file

_DATASET_SUFFIXES = (".mat", ".csv", ".dat")  # of CardRF, DroneRF and DroneDetect


def read_file_layout(file_name: str | None, sample_format: str | None, sensor: Sensor | None) -> FileLayout:
    """Describe the recording `file_name`, or standard input if that is None."""
    if sensor == "acoustic" and Path(file_name or "").suffix.lower() not in audio_file.SUFFIXES:
        raise RecordingError("audio must be in an audio or video file, such as WAV, FLAC, Ogg, MP3, M4A or MP4")
    if file_name is None:
        return raw_iq.read_raw_layout(None, sample_format)
    path = _resolve_path(file_name)
    suffix = path.suffix.lower()
    is_unpaired_data = suffix == DATA_SUFFIX and not find_pair_file(path, META_SUFFIX).exists()
    if suffix in (META_SUFFIX, DATA_SUFFIX) and not (is_unpaired_data and sample_format):
        return sigmf_reader.read_pair_layout(path)
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        return sigmf_reader.read_archive_layout(path)
    if suffix in audio_file.SUFFIXES or audio_file.has_wav_signature(path):
        return audio_file.read_audio_layout(path, sensor)
    if suffix == sdriq_file.SUFFIX:
        return sdriq_file.read_sdriq_layout(path)
    if strip_compression_suffix(path).suffix.lower() in (*audio_file.SUFFIXES, sdriq_file.SUFFIX, META_SUFFIX):
        raise RecordingError("only raw IQ can be read while compressed; decompress the file first")
    if suffix in _DATASET_SUFFIXES and not sample_format:
        from dronewatch.sources.formats.datasets import read_dataset_layout

        if layout := read_dataset_layout(path):
            return layout
    return raw_iq.read_raw_layout(path, sample_format)


def _resolve_path(file_name: str) -> Path:
    """Return the path of a readable recording. The stem of a SigMF pair resolves to the metadata file."""
    if "\0" in file_name:
        raise RecordingError("a file name cannot contain a NUL character")
    path = Path(file_name)
    if not path.exists():
        meta_path = find_pair_file(path, META_SUFFIX)
        if meta_path.exists():
            path = meta_path
    if path.is_dir():
        raise RecordingError("the path is a directory; name the recordings in the directory")
    if path.stat().st_size == 0 and path.is_file():
        raise RecordingError("the file is empty")
    return path
