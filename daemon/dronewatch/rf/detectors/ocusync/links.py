"""Grouping of the bursts that have OcuSync's structure into video and control links, and the links' detections."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Records
from dronewatch.results import HOPPING_TOLERANCE_HZ, BurstSpan, Detection, create_radio_signal
from dronewatch.rf.detectors.ocusync.analysis import BurstStructure
from dronewatch.rf.detectors.ocusync.prefixes import SUBCARRIER_SPACINGS_HZ
from dronewatch.rf.detectors.ocusync.reference import MIN_STRONG_SCORE
from dronewatch.units import format_hz, format_seconds

LABEL = "dji_ocusync"
VIDEO_MODE_ID = "video"
CONTROL_MODE_ID = "control"
LONG_CONTROL_MODE_ID = "control-long-bursts"
MODE_IDS = (VIDEO_MODE_ID, CONTROL_MODE_ID, LONG_CONTROL_MODE_ID)
BANDS_HZ = ((2400e6, 2483.5e6), (5150e6, 5250e6), (5725e6, 5850e6))  # in which DJI transmits

# Control is up to 4.5 MHz wide, and video at least 9 MHz.
MIN_VIDEO_WIDTH_HZ = 5.5e6
# A narrower part of video is told by the duty cycle of its channel: 17% or more, against 8% or less for control.
_MIN_VIDEO_DUTY_CYCLE = 0.13
DUTY_CYCLE_WINDOW_S = 24e-3
# Bursts on one channel are control only once they span this time, in which video would have shown its duty cycle.
_MIN_SINGLE_CHANNEL_SPAN_S = 2.5 * DUTY_CYCLE_WINDOW_S
_MIN_LONG_CONTROL_DURATION_S = 1.2e-3  # between the 0.8 ms of O4+ and the 1.7 ms of long bursts
_MAX_CONTROL_DURATION_S = 2e-3
_MIN_DISTORTED_WIDTH_RATIO = 2.0  # of the box to the reference symbol
# A link needs this many bursts, of which a weak one counts as half.
_NEW_LINK_BURST_COUNT = 3.0
_RENEWAL_BURST_COUNT = 1.5
CONFIDENCE = 0.99
# A fade can mask either half of the signal. At the passband's edge, any part of the widest signal may be visible.
_FADING_TOLERANCE_WIDTHS = 1.1
_TRUNCATED_TOLERANCE_HZ = 40e6
# A band that extends beyond this fraction of the sample rate from the tuning may continue outside the passband.
_PASSBAND_EDGE_FRACTION = 0.42
# Two boxes of one transmitter have widths, durations and SNRs within these ratios.
_MAX_WIDTH_RATIO = 1.4
_MAX_DURATION_RATIO = 1.4
_MAX_SNR_RATIO = 3.0
_MAX_CENTER_DISTANCE_WIDTHS = 0.25
# A generation is named only if this fraction of the bursts shows it.
_MIN_GENERATION_FRACTION = 0.7


class Observation(NamedTuple):
    """A burst that has OcuSync's structure."""

    box: BurstSpan  # as the segmenter measured it, which includes any distortion
    box_snr: float
    structure: BurstStructure
    start_s: float
    center_hz: float
    tuning_hz: float
    is_truncated: bool  # by the passband
    duty_cycle: float  # of similar boxes on its channel

    def overlaps_channel(self, other: "Observation") -> bool:
        """Return whether the centre of the narrower burst lies in the band of the wider one."""
        return abs(self.center_hz - other.center_hz) < max(self.structure.width_hz, other.structure.width_hz) / 2

    def match_boxes(self, bursts: Records, *, is_hopping: bool) -> Array:
        """Return a mask of the `bursts`, of BURST_MEASUREMENT_DTYPE, that may be from the same transmitter."""
        return match_boxes(bursts, self.box, self.box_snr, is_hopping=is_hopping)


class Link(NamedTuple):
    observations: Sequence[Observation]  # oldest first
    is_video: bool

    def has_enough_bursts(self, *, is_renewal: bool) -> bool:
        count = sum(1 if burst.structure.score >= MIN_STRONG_SCORE else 0.5 for burst in self.observations)
        return count >= (_RENEWAL_BURST_COUNT if is_renewal else _NEW_LINK_BURST_COUNT)

    def find_own_boxes(self, bursts: Records) -> Array:
        """Like `match_boxes`, without shorter bursts: if the receiver clips, those may be control with a wide box."""
        min_duration_s = min(burst.box.duration_s for burst in self.observations) / _MAX_DURATION_RATIO
        is_own: Array = self.match_boxes(bursts) & (bursts["duration_s"] > min_duration_s)
        return is_own

    def match_boxes(self, bursts: Records) -> Array:
        """Return a mask of the `bursts`, of BURST_MEASUREMENT_DTYPE, that resemble the link's typical box."""
        by_area = sorted(self.observations, key=lambda burst: burst.box.width_hz * burst.box.duration_s)
        return by_area[len(by_area) // 2].match_boxes(bursts, is_hopping=not self.is_video)


def match_boxes(bursts: Records, box: BurstSpan, snr: float, *, is_hopping: bool) -> Array:
    """Return a mask of the `bursts` like `box` in width and SNR, and in duration if `is_hopping`, else in centre."""
    is_similar = _is_within_ratio(bursts["width_hz"], box.width_hz, _MAX_WIDTH_RATIO)
    is_similar &= _is_within_ratio(bursts["snr"], snr, _MAX_SNR_RATIO)
    if is_hopping:
        is_similar &= _is_within_ratio(bursts["duration_s"], box.duration_s, _MAX_DURATION_RATIO)
    tolerance_hz = HOPPING_TOLERANCE_HZ if is_hopping else _MAX_CENTER_DISTANCE_WIDTHS * box.width_hz
    is_similar &= np.abs(bursts["center_hz"] - box.center_hz) < tolerance_hz
    return is_similar


def measure_duty_cycle(bursts: Records, box: BurstSpan, snr: float) -> float:
    """Return the duty cycle, in the last DUTY_CYCLE_WINDOW_S of `bursts`, of those like `box` on its channel."""
    is_counted = bursts["start_s"] > bursts["start_s"].max() - DUTY_CYCLE_WINDOW_S
    is_counted &= match_boxes(bursts, box, snr, is_hopping=False) & match_boxes(bursts, box, snr, is_hopping=True)
    return float(bursts["duration_s"][is_counted].sum()) / DUTY_CYCLE_WINDOW_S


def group_links(observations: Sequence[Observation], earlier_video_bursts: Sequence[Observation]) -> list[Link]:
    """Return a video link for each channel that has one, and a control link for each band.

    A fragment of video is not taken for control, also if only `earlier_video_bursts` show that channel.
    """
    wide = [burst for burst in observations if burst.structure.width_hz >= MIN_VIDEO_WIDTH_HZ]
    narrow = [burst for burst in observations if burst.structure.width_hz < MIN_VIDEO_WIDTH_HZ]
    links = [Link(channel, is_video=True) for channel in _group_channels(wide)]
    hops: list[Observation] = []
    for channel in _group_channels(narrow):
        if _has_video_timing(channel, narrow):
            links.append(Link(channel, is_video=True))
        else:
            hops += channel
    video_bursts = [*earlier_video_bursts, *(link.observations[-1] for link in links)]
    hops = sorted((hop for hop in hops if not _may_be_part_of_video(hop, video_bursts)), key=lambda hop: hop.start_s)
    while hops:
        latest = hops[-1]
        band = [hop for hop in hops if abs(hop.center_hz - latest.center_hz) <= HOPPING_TOLERANCE_HZ]
        hops = [hop for hop in hops if abs(hop.center_hz - latest.center_hz) > HOPPING_TOLERANCE_HZ]
        has_hopped = not all(hop.overlaps_channel(latest) for hop in band)
        if has_hopped or latest.start_s - band[0].start_s > _MIN_SINGLE_CHANNEL_SPAN_S:
            links.append(Link(band, is_video=False))
    return links


def reaches_passband_edge(offset_hz: float, width_hz: float, sample_rate: float) -> bool:
    """Return whether a band at `offset_hz` from the tuning may continue outside the passband."""
    return abs(offset_hz) + width_hz / 2 > _PASSBAND_EDGE_FRACTION * sample_rate


def get_video_tolerance_hz(width_hz: float, *, is_truncated: bool) -> float:
    """Return the association tolerance of a video link that measures `width_hz`."""
    return _TRUNCATED_TOLERANCE_HZ if is_truncated else _FADING_TOLERANCE_WIDTHS * width_hz


def create_detection(link: Link, now_s: float) -> Detection:
    """Return the detection of `link`, whose spans are the boxes of its observations."""
    bursts = link.observations
    width_hz = median(burst.structure.width_hz for burst in bursts)
    duration_s = median(burst.box.duration_s for burst in bursts)
    if link.is_video:
        mode_id = VIDEO_MODE_ID
        tolerance_hz = get_video_tolerance_hz(width_hz, is_truncated=any(burst.is_truncated for burst in bursts))
        channels = "on one channel"
    else:
        mode_id = LONG_CONTROL_MODE_ID if duration_s > _MIN_LONG_CONTROL_DURATION_S else CONTROL_MODE_ID
        tolerance_hz = HOPPING_TOLERANCE_HZ
        channel_count = sum(1 for _ in _group_channels(bursts))
        channels = f"over {channel_count} channels" if channel_count > 1 else "on one channel"
    spacing_hz, _ = Counter(burst.structure.spacing_hz for burst in bursts).most_common(1)[0]
    reason = (
        f"{len(bursts)} OFDM bursts of {format_seconds(duration_s)}, {format_hz(width_hz, digits=2)} wide, {channels}; "
        f"each has {format_hz(spacing_hz)} subcarriers and opens with a Zadoff-Chu symbol ({_name_link(link)})"
    )
    return Detection(
        label=LABEL,
        kind="aircraft" if link.is_video else "controller",
        sensors=("rf",),
        confidence=CONFIDENCE,
        reason=reason,
        offset_s=now_s,
        signal=create_radio_signal(
            median(burst.center_hz for burst in bursts), width_hz, median(burst.structure.snr for burst in bursts)
        ),
        spans=tuple(burst.box for burst in bursts),
        mode_id=mode_id,
        instance_index=1,
        association_tolerance_hz=tolerance_hz,
        may_change_channel=True,
    )


def _is_within_ratio(values: Array, reference: float, max_ratio: float) -> Array:
    return (values < reference * max_ratio) & (values > reference / max_ratio)


def _group_channels(observations: Sequence[Observation]) -> Iterator[list[Observation]]:
    """Yield the observations on each channel, starting with the channel of the latest one."""
    while observations:
        latest = observations[-1]
        yield [burst for burst in observations if burst.overlaps_channel(latest)]
        observations = [burst for burst in observations if not burst.overlaps_channel(latest)]


def _has_video_timing(channel: Sequence[Observation], narrow: Sequence[Observation]) -> bool:
    """Return whether the bursts of one `channel`, among all `narrow` ones, are too long or too frequent for control."""
    duration_s = median(burst.box.duration_s for burst in channel)
    duty_cycle = median(burst.duty_cycle for burst in channel)
    if median(burst.box.width_hz / burst.structure.width_hz for burst in channel) < _MIN_DISTORTED_WIDTH_RATIO:
        return duty_cycle >= _MIN_VIDEO_DUTY_CYCLE or duration_s > _MAX_CONTROL_DURATION_S
    # Clipping widens the boxes of every channel to the passband, so their duty cycle is that of all channels.
    durations_s = np.array([burst.box.duration_s for burst in narrow if burst.tuning_hz == channel[-1].tuning_hz])
    similar_count = int(_is_within_ratio(durations_s, duration_s, _MAX_DURATION_RATIO).sum())
    return duty_cycle * len(channel) / max(similar_count, len(channel)) >= _MIN_VIDEO_DUTY_CYCLE


def _may_be_part_of_video(burst: Observation, video_bursts: Sequence[Observation]) -> bool:
    """Return whether a narrow burst is on a video channel, and the passband or a fade may have removed the rest."""
    may_be_wider = burst.is_truncated or burst.box.width_hz >= MIN_VIDEO_WIDTH_HZ
    return may_be_wider and any(burst.overlaps_channel(video_burst) for video_burst in video_bursts)


def _name_link(link: Link) -> str:
    """Return the link's role, after its generation if the bursts agree on one."""
    role = "video" if link.is_video else "control"
    generations = Counter(_get_generation(burst.structure, is_video=link.is_video) for burst in link.observations)
    generation, count = generations.most_common(1)[0]
    return f"{generation} {role}" if count >= _MIN_GENERATION_FRACTION * len(link.observations) else role


def _get_generation(structure: BurstStructure, *, is_video: bool) -> str:
    if structure.spacing_hz > SUBCARRIER_SPACINGS_HZ[0]:
        return "O4"
    if structure.has_preamble_gap:
        return "O4+"
    if not is_video:
        return "O2 or O3"
    return "O3" if structure.is_interleaved else "O2"
