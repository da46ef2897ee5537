"""The internal records that pass between sources, detectors, tracking and outputs. None is published or stored.

None is modified either. Those that are created for each frame are not `frozen`, because that slows their constructors.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dronewatch.messages import Detail, FrameKind, Identity, Kind, Level, Origin, RadioSignal, Sensor, Sound

# An alert ends this long after its last detection: longer than a fade, or a few lost DroneID bursts.
DEFAULT_HOLD_TIME_S = 10.0
# The association tolerance of a frequency-hopping link: wider than any hopping band, and narrower than the gap
# between 440 and 850 MHz.
HOPPING_TOLERANCE_HZ = 300e6
# The threshold of each detector that integrates under the noise, as a rate on noise alone.
MAX_FALSE_ALARMS_PER_HOUR = 1e-3
# A link candidate that noise would produce more often than this is of no use to fusion, and is not reported.
MAX_CANDIDATE_FALSE_ALARMS_PER_HOUR = 10.0
NO_SIGNAL_DBFS = -200.0  # the level that is reported when none can be measured
_MIN_REPORTED_SNR = 1e-3

# A burst in source time and absolute frequency. `snr` is linear, `family` indexes the family model's classes, and
# `is_truncated` means that the burst reaches the edge of the receiver's passband.
BURST_MEASUREMENT_DTYPE = np.dtype(
    [(name, np.float64) for name in ("start_s", "duration_s", "center_hz", "width_hz", "snr")]
    + [("family", np.int64), ("is_truncated", np.bool_)],
    align=True,
)


@dataclass(frozen=True)
class SourceContext:
    """The attributes of a source that its alerts need. Node time is source time plus `clock_offset_s`."""

    name: str
    origin: Origin
    clock_offset_s: float = 0.0
    hold_time_s: float = DEFAULT_HOLD_TIME_S


class BurstSpan(NamedTuple):
    """The extent of a burst, in source time and absolute frequency."""

    start_s: float
    duration_s: float
    center_hz: float
    width_hz: float

    def overlaps_span(self, other: "BurstSpan") -> bool:
        """Return whether the starts and the centres both differ by less than half of the smaller extent."""
        overlaps_in_time = abs(self.start_s - other.start_s) < min(self.duration_s, other.duration_s) / 2
        return overlaps_in_time and abs(self.center_hz - other.center_hz) < min(self.width_hz, other.width_hz) / 2


class EmitterMeasurement(NamedTuple):
    """A group of similar bursts over a short period, and the reason why it is or is not detected."""

    start_s: float  # source time of its first burst
    end_s: float  # source time of the end of its last burst
    low_hz: float  # the lowest and the highest centre frequency of its bursts
    high_hz: float
    width_hz: float  # of one burst
    duration_s: float  # of one burst
    interval_s: float | None  # None if its bursts have no steady repetition interval
    channel_count: int
    duty_cycle: float
    snr_db: float
    family: str
    label: str | None  # of the detection that accounts for it, if any
    reason: str


@dataclass(slots=True)
class Packet:
    """A frame whose CRC has been verified, from IQ, an adapter or a file. A decoder for its `link_type` parses it."""

    link_type: str
    payload: bytes
    offset_s: float  # source time of its end
    signal: RadioSignal | None  # None if the receiver reports no frequency
    span: BurstSpan | None = None  # set if it was demodulated from IQ
    phy: str = ""  # the physical layer, if it is known: "1M", "Coded S=8", "DSSS 1 Mb/s", "OFDM 6 Mb/s" and so on
    unix_time_s: float | None = None  # set if a capture file states it


class DecodedFrame(NamedTuple):
    """The contents of a packet, as the `frame` message reports them."""

    kind: FrameKind
    # Its `model_fields_set` has the fields that this frame carries, including those that it declares unknown.
    identity: Identity | None
    payload: bytes
    protocol: str = "dji_droneid"
    transport: str | None = None
    address: str | None = None  # of the transmitter, if the link layer has one


@dataclass(slots=True)
class Detection:
    """A measurement that is sufficient for an alert. The tracker decides which alert it belongs to."""

    label: str
    kind: Kind
    sensors: tuple[Sensor, ...]  # both, for a fused detection
    confidence: float
    reason: str
    offset_s: float  # source time
    signal: RadioSignal | None = None
    sound: Sound | None = None
    frame: DecodedFrame | None = None
    packet: Packet | None = None  # set if the whole packet is to be kept as evidence
    spans: tuple[BurstSpan, ...] = ()  # the bursts that it is based on
    emitter: EmitterMeasurement | None = None  # set if the measurements are all that identifies the transmitter
    # Detections with equal ids share an alert, whatever their labels and frequencies. The id is never parsed.
    transmitter_id: str | None = None
    mode_id: str = ""  # the link mode, as suppression rules store it
    instance_index: int = 0  # distinguishes simultaneous transmitters of one mode
    association_tolerance_hz: float = math.inf
    # Whether a detection beyond the tolerance is still the same transmitter, unless both channels stay in use.
    may_change_channel: bool = False
    hold_time_factor: float = 1.0  # multiplies the source's hold time
    max_level: Level = "confirmed"  # the highest level that this detection can justify, however often it recurs

    @property
    def is_fused(self) -> bool:
        return len(self.sensors) > 1

    @property
    def serial(self) -> str | None:
        """The serial number in the decoded frame."""
        return self.frame.identity.serial if self.frame and self.frame.identity else None

    @property
    def association_key(self) -> str | tuple[str, int] | None:
        """What distinguishes transmitters with one label, or None if this detection could come from any of them."""
        if self.transmitter_id is not None:
            return self.transmitter_id
        return (self.mode_id, self.instance_index) if self.mode_id else None

    def may_be_same_transmitter(self, other: "Detection") -> bool:
        """Return whether two radio detections are compatible in id, or else in label, key and frequency."""
        if self.transmitter_id is not None and self.transmitter_id == other.transmitter_id:
            return True
        if self.signal is None or other.signal is None or self.label != other.label:
            return False
        if self.association_key and other.association_key and self.association_key != other.association_key:
            return False
        tolerance_hz = max(self.association_tolerance_hz, other.association_tolerance_hz)
        return abs(self.signal.center_hz - other.signal.center_hz) <= tolerance_hz


class BurstTable(NamedTuple):
    """The bursts of one epoch."""

    measurements: NDArray[Any]  # BURST_MEASUREMENT_DTYPE
    family_names: Sequence[str]  # indexed by the `family` field


class SpectrogramBlock(NamedTuple):
    """One epoch's spectrogram, for displays. `power` is valid only during the callback that receives it."""

    power: NDArray[np.float32]  # shape (rows, bins), in ascending frequency
    sample_rate: float
    center_hz: float | None  # None if the tuning is unknown
    row_duration_s: float
    rows_end_s: float  # source time of the end of the last row
    end_s: float  # equals the `end_s` of the epoch's result
    noise_power: float | None  # of one cell; None until the noise floor has been estimated


class AudioSpectrum(NamedTuple):
    """The most recent part of an audio window, for displays."""

    intensities: NDArray[np.float32]  # shape (frames, frequencies); 0 is the background and 1 is full scale
    frequencies_hz: NDArray[Any]
    drone_score: float


class FusionFeatureVector(NamedTuple):
    """One burst's element of its emitter's input sequence for the fusion network."""

    emitter_index: int
    burst: Any  # one record of BURST_MEASUREMENT_DTYPE
    features: NDArray[np.float32]


class LinkCandidate(NamedTuple):
    """A weak detector's evidence of a link, below or above its threshold. It raises an alert only with rotor sound."""

    detection: Detection  # as the detector would report it
    # The expected number of this detector's candidates in an hour of noise that are at least as strong: the
    # statistic's tail probability times the number of hypotheses that are tested in an hour.
    false_alarms_per_hour: float


class RfFusionInput(NamedTuple):
    feature_vectors: Sequence[FusionFeatureVector]
    candidates: Sequence[LinkCandidate] = ()


class AudioFusionInput(NamedTuple):
    """One audio window. `state` and `cepstra` are None if the microphone is silent."""

    log_odds: float  # of the audio model's first label
    drone_score: float
    state: NDArray[np.float32] | None  # the final state of the audio network
    cepstra: NDArray[np.float32] | None


class RawSliceInput(NamedTuple):
    """Features of fixed-length slices of raw samples, for a classifier that may pair two sensors."""

    sensor: Sensor
    starts_s: Sequence[float]
    features: Sequence[NDArray[np.float32]]


def _create_no_details(source_name: str) -> Iterable[Detail]:
    return ()


@dataclass(slots=True)
class EpochResult:
    """The output of any processor for one epoch of its source."""

    end_s: float  # source time
    detections: Sequence[Detection] = ()
    level_dbfs: float = NO_SIGNAL_DBFS  # the noise floor of IQ, or the level of audio
    clipped_fraction: float = 0.0
    # The processor's raw statistic. For RF, its progress to the threshold, which is at 1; for audio, its margin over
    # the threshold.
    score: float = 0.0
    center_hz: float = 0.0  # the tuning, or 0 if there is none
    needs_dwell: bool = False  # asks a sweep for more time at this tuning
    bursts: BurstTable | None = None
    emitters: Sequence[EmitterMeasurement] = ()  # measured periodically, so empty in most epochs
    audio_spectrum: AudioSpectrum | None = None
    fusion_input: RfFusionInput | AudioFusionInput | RawSliceInput | None = None
    # Builds the `burst`, `window` or `slice` messages, given the source's name. It is called only on request.
    create_details: Callable[[str], Iterable[Detail]] = _create_no_details


class AcceptedDetection(NamedTuple):
    """A detection that no rule has suppressed, with the id of its alert."""

    detection: Detection
    alert_id: str


def convert_snr_to_db(snr: float) -> float:
    """Return a linear SNR as it is reported: in dB, rounded, and with a lower bound."""
    return round(float(10 * np.log10(max(snr, _MIN_REPORTED_SNR))), 1)


def create_radio_signal(center_hz: float, width_hz: float, snr: float, channel: str | None = None) -> RadioSignal:
    """Return a signal's frequency, width and SNR, rounded to the precision of the measurement. `snr` is linear."""
    snr_db = convert_snr_to_db(snr)
    return RadioSignal(center_hz=round(center_hz, -2), bandwidth_hz=round(width_hz, -2), snr_db=snr_db, channel=channel)
