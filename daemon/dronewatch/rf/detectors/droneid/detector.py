"""DJI DroneID: candidate selection, and the job that synchronises to a burst and decodes it.

Timings: a burst of nine OFDM symbols (eight from older aircraft), 643 us long and 9 MHz wide, about every 600 ms, on
one of eight channels at 2.4 and 5.8 GHz. Symbols 3 and 5 are Zadoff-Chu sequences.

Checked by tests/rf/detectors/test_droneid.py and tools/evaluate_droneid.py, on simulated bursts and on the real
bursts of the recordings rf/drone/mavic_air_2 and links/droneid/mini2.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dronewatch.decoders.dji_droneid import LABEL, LINK_TYPE
from dronewatch.dsp.arrays import Records
from dronewatch.dsp.sample_formats import from_complex
from dronewatch.results import BurstSpan, BurstTable, Detection, Packet, create_radio_signal
from dronewatch.rf.detectors.base import (
    Coverage,
    Detector,
    DetectorContext,
    DetectorSpec,
    EpochPlan,
    EpochReview,
    Job,
    RfModels,
)
from dronewatch.rf.detectors.droneid import coding, frame
from dronewatch.rf.detectors.droneid.chirp_search import ChirpMatch, find_chirp
from dronewatch.rf.detectors.droneid.demodulator import LEAD_S, demodulate_burst
from dronewatch.rf.detectors.droneid.synchronisation import WINDOW_S, SyncResult, find_burst
from dronewatch.rf.detectors.droneid.weak_search import BurstCandidate, find_weak_candidates
from dronewatch.rf.detectors.ocusync.links import LABEL as OCUSYNC_LABEL
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.segmentation.bursts import MAX_WIFI_DURATION_S
from dronewatch.rf.snippet import IqSnippet
from dronewatch.rf.token_bucket import TokenBucket
from dronewatch.sources.base import DwellRequirement

# Bursts are 600 ms apart, so the probability of receiving one is the fraction of time spent on its channel.
_MIN_DWELL_S = 0.1
_REFERENCE_SPAN_S = 0.2e-3  # from the start of the first reference symbol to the end of the second
REFERENCE_DELAY_S = frame.get_body_start(frame.FIRST_REFERENCE) / frame.SAMPLE_RATE  # from the start of the burst
# A candidate that is longer than a window is covered by several, which overlap by more than _REFERENCE_SPAN_S.
_WINDOW_STEP_S = WINDOW_S - 1.25 * _REFERENCE_SPAN_S
_MAX_WINDOW_COUNT = 3
# A segmented burst has DroneID's size if its duration is in this range and its width within this relative tolerance.
_MIN_DURATION_S = 0.5e-3
_MAX_DURATION_S = 0.72e-3
_WIDTH_TOLERANCE = 0.15
# A wider burst can only be a collision. It must contain a DroneID channel, to within the margin.
_MIN_COLLISION_WIDTH_HZ = 1.3 * frame.WIDTH_HZ
_COLLISION_MARGIN_HZ = 1e6
# For this long after an OcuSync link's detection, an overlap of this width is sufficient. Most Wi-Fi channels have one.
_VIDEO_HOLD_S = 3.0
_MIN_OVERLAP_HZ = 2e6
_COLLISION_MARGIN_S = frame.BURST_DURATION_S / 4  # searched before and after the wider burst
# Below this correlation, at about -8 dB, no burst decodes and the frequency estimate is unreliable.
_MIN_DECODE_CORRELATION = 0.09
# For a burst that has the reference symbols but does not decode.
_CONFIDENCE = 0.99
_HIGH_CONFIDENCE = 0.999
_HIGH_CONFIDENCE_CORRELATION = 0.07
# Each kind of candidate has its own token bucket, so that the less likely kinds cannot displace the others.
_PRIMARY_JOBS_PER_S = 100
_PRIMARY_CAPACITY = 32
_SECONDARY_JOBS_PER_S = 30
_SECONDARY_CAPACITY = 8
_SECONDARY_INITIAL_TOKENS = 32
_WEAK_JOBS_PER_S = 20
_WEAK_CAPACITY = 8


class _SegmentedCandidates(NamedTuple):
    primary: list[BurstCandidate]  # with DroneID's width and duration
    collisions: list[BurstCandidate]  # bursts that may cover a DroneID burst, with the offsets that it may have
    secondary: list[BurstCandidate]  # other large bursts, first those with DroneID's width


class DroneIdDetector(Detector):
    """Checks every burst of DroneID's size, and at lower rates collisions, other large bursts and weak candidates.

    Bursts in which the chirp search finds the first reference symbol are checked first, so that a video link's bursts
    cannot use up their tokens.
    """

    def __init__(self, context: DetectorContext) -> None:
        self._counts = context.counts
        self._primary_limit = TokenBucket(rate_per_s=_PRIMARY_JOBS_PER_S, capacity=_PRIMARY_CAPACITY)
        self._secondary_limit = TokenBucket(
            rate_per_s=_SECONDARY_JOBS_PER_S, capacity=_SECONDARY_CAPACITY, initial_tokens=_SECONDARY_INITIAL_TOKENS
        )
        self._weak_limit = TokenBucket(rate_per_s=_WEAK_JOBS_PER_S, capacity=_WEAK_CAPACITY)
        self._chirp_times_s: deque[float] = deque(maxlen=_PRIMARY_CAPACITY)
        self._video_expiry_s = -math.inf

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        sample_rate = epoch.geometry.sample_rate
        if sample_rate < frame.MIN_WIDTH_HZ:
            return EpochPlan()
        has_video = epoch.end_s < self._video_expiry_s
        candidates = _select_candidates(epoch.bursts, epoch.center_hz, sample_rate, has_video=has_video)
        sample_count = epoch.history.stop
        if (
            epoch.is_last
            and _REFERENCE_SPAN_S * sample_rate < sample_count < _MAX_WINDOW_COUNT * WINDOW_S * sample_rate
        ):
            # In a recording that is trimmed to one burst, the segmenter has no edge to find.
            candidates.primary.append(BurstCandidate(0, sample_count, 0.0))
        primary = sorted(candidates.primary, key=lambda candidate: self._find_new_chirp(candidate, epoch) is None)
        secondary = self._search_collisions(candidates.collisions, epoch)
        secondary += [candidate for candidate in candidates.secondary if not self._has_chirp(candidate, epoch)]
        jobs = self._create_jobs(primary, self._primary_limit, epoch)
        jobs += self._create_jobs(secondary, self._secondary_limit, epoch)
        if not epoch.is_last:
            jobs += self._create_jobs(find_weak_candidates(epoch), self._weak_limit, epoch)
        return EpochPlan(jobs=jobs)

    def review_epoch(self, bursts: BurstTable, detections: Sequence[Detection], end_s: float) -> EpochReview:
        if any(detection.label == OCUSYNC_LABEL for detection in detections):
            self._video_expiry_s = end_s + _VIDEO_HOLD_S
        return EpochReview()

    def _search_collisions(self, collisions: Sequence[BurstCandidate], epoch: IqEpoch) -> list[BurstCandidate]:
        """Return the part of each burst that has DroneID's chirp, the best match first."""
        sample_rate = epoch.geometry.sample_rate
        margin_samples = round(_COLLISION_MARGIN_S * sample_rate)
        matches = []
        for collision in collisions:
            region = collision._replace(start=collision.start - margin_samples, stop=collision.stop + margin_samples)
            if match := self._find_new_chirp(region, epoch):
                start = match.start - round(REFERENCE_DELAY_S * sample_rate)
                stop = start + round(frame.BURST_DURATION_S * sample_rate)
                matches.append((match.correlation, collision._replace(start=start, stop=stop)))
        return [candidate for _, candidate in sorted(matches, reverse=True)]

    def _find_new_chirp(self, candidate: BurstCandidate, epoch: IqEpoch) -> ChirpMatch | None:
        """Return the chirp in `candidate` and record its time, unless an overlapping burst has already had it."""
        start = max(candidate.start, epoch.history.start)
        match = find_chirp(epoch.history.get_samples(start, candidate.stop), epoch.geometry.sample_rate)
        if match is None:
            return None
        time_s = epoch.get_time_s(start + match.start)
        if any(abs(time_s - other_s) < _REFERENCE_SPAN_S for other_s in self._chirp_times_s):
            return None
        self._chirp_times_s.append(time_s)
        return match._replace(start=start + match.start)

    def _has_chirp(self, candidate: BurstCandidate, epoch: IqEpoch) -> bool:
        """Return whether a recorded chirp, which has its own job, lies in `candidate`."""
        start_s, stop_s = epoch.get_time_s(candidate.start), epoch.get_time_s(candidate.stop)
        return any(start_s <= time_s < stop_s for time_s in self._chirp_times_s)

    def _create_jobs(self, candidates: Sequence[BurstCandidate], rate_limit: TokenBucket, epoch: IqEpoch) -> list[Job]:
        """Return a job for each window of each candidate, in order, until `rate_limit` has no tokens."""
        rate_limit.refill_tokens(epoch.end_s)
        jobs: list[Job] = []
        for index, candidate in enumerate(candidates):
            if rate_limit.token_count < 1:
                self._counts["droneid_checks_over_budget"] += len(candidates) - index
                break
            window_starts = _get_window_starts(candidate, epoch)
            granted_count = rate_limit.acquire_tokens(len(window_starts))
            jobs += [_create_job(candidate, window_start, epoch) for window_start in window_starts[:granted_count]]
        return jobs


def _select_candidates(
    bursts: Records, tuning_hz: float, sample_rate: float, *, has_video: bool
) -> _SegmentedCandidates:
    primary = []
    collisions = []
    matching_width = []
    other_width = []
    channel_offsets_hz = [hz - tuning_hz for hz in frame.CHANNELS_HZ if abs(hz - tuning_hz) < sample_rate / 2]
    wide_bursts = bursts.compress(bursts["width_hz"] > frame.MIN_WIDTH_HZ)
    columns = (wide_bursts[name].tolist() for name in ("start", "stop", "offset_hz", "width_hz", "snr"))
    for start, stop, offset_hz, width_hz, snr in zip(*columns, strict=True):
        duration_s = (stop - start) / sample_rate
        if duration_s <= _REFERENCE_SPAN_S:
            continue
        # In a collision the burst's centre is that of the other signal, so the known channels are searched.
        is_wider = width_hz > _MIN_COLLISION_WIDTH_HZ
        min_overlap_hz = frame.WIDTH_HZ - _COLLISION_MARGIN_HZ if is_wider and not has_video else _MIN_OVERLAP_HZ
        max_distance_hz = (width_hz + frame.WIDTH_HZ) / 2 - min_overlap_hz
        offsets_hz = [hz for hz in channel_offsets_hz if abs(hz - offset_hz) < max_distance_hz]
        if not is_wider:
            if abs(width_hz / min(frame.WIDTH_HZ, sample_rate) - 1) >= _WIDTH_TOLERANCE:
                other_width.append(BurstCandidate(start, stop, offset_hz))
            elif _MIN_DURATION_S < duration_s < _MAX_DURATION_S:
                primary.append(BurstCandidate(start, stop, offset_hz, snr))
                continue
            else:
                matching_width.append(BurstCandidate(start, stop, offset_hz, snr))
            # A continuous signal that is on no known channel, such as a cell's downlink, is not searched.
            if offsets_hz or duration_s < MAX_WIFI_DURATION_S:
                offsets_hz.append(offset_hz)
        if offsets_hz and duration_s > _MIN_DURATION_S:
            collisions.append(BurstCandidate(start, stop, offsets_hz[0], other_offsets_hz=tuple(offsets_hz[1:])))
    return _SegmentedCandidates(primary, collisions, matching_width + other_width)


def _get_window_starts(candidate: BurstCandidate, epoch: IqEpoch) -> range:
    """Return the first sample of each search window. A short candidate is centred in one window."""
    window_samples = round(WINDOW_S * epoch.geometry.sample_rate)
    step_samples = round(_WINDOW_STEP_S * epoch.geometry.sample_rate)
    start = max(candidate.start, epoch.history.start)
    margin_samples = max(0, window_samples - (candidate.stop - start)) // 2
    stop = max(candidate.stop - window_samples + step_samples, start + 1)
    return range(max(start - margin_samples, 0), stop, step_samples)[:_MAX_WINDOW_COUNT]


def _create_job(candidate: BurstCandidate, window_start: int, epoch: IqEpoch) -> Job:
    sample_rate = epoch.geometry.sample_rate
    # A burst that is only partly inside the window is decoded with the samples on either side.
    margin_samples = round(LEAD_S * sample_rate)
    lead_samples = min(window_start - epoch.history.start, margin_samples)
    start = window_start - lead_samples
    samples = epoch.history.get_samples(start, window_start + round(WINDOW_S * sample_rate) + margin_samples)
    snippet = IqSnippet(samples, sample_rate, candidate.offset_hz, frame.WIDTH_HZ)
    arguments = (snippet, max(lead_samples, 0), epoch.center_hz, epoch.get_time_s(start), candidate.snr)
    return partial(detect_burst, *arguments, other_offsets_hz=candidate.other_offsets_hz)


def detect_burst(
    snippet: IqSnippet,
    lead_samples: int,
    tuning_hz: float,
    start_s: float,
    segmenter_snr: float = 0.0,
    *,
    other_offsets_hz: Sequence[float] = (),
) -> list[Detection | Packet]:
    """Search the window that begins `lead_samples` into `snippet`, whose first sample is at source time `start_s`.

    Returns one packet if a burst decodes, one detection if only its reference symbols match, and otherwise nothing.
    The demodulator's SNR includes the transmitter's own distortion, so `segmenter_snr` is reported if it is higher.
    The burst's channel is the snippet's or one of `other_offsets_hz`, whichever correlates best.
    """
    sample_rate = snippet.sample_rate
    syncs = [
        (sync, offset_hz)
        for offset_hz in (snippet.offset_hz, *other_offsets_hz)
        if (sync := find_burst(replace(snippet, samples=snippet.samples[lead_samples:], offset_hz=offset_hz)))
    ]
    if not syncs:
        return []
    sync, channel_offset_hz = max(syncs)
    snippet = replace(snippet, offset_hz=channel_offset_hz)
    position_s = lead_samples / sample_rate + sync.position_s
    if sync.correlation > _MIN_DECODE_CORRELATION:
        start = max(0, round((position_s - LEAD_S) * sample_rate))
        aligned_snippet = replace(snippet, samples=snippet.samples[start:])
        demodulation = demodulate_burst(aligned_snippet, sync._replace(position_s=position_s - start / sample_rate))
        payload = coding.decode_block(demodulation.soft_bits)
        offset_hz = demodulation.offset_hz
        snr = demodulation.snr
    else:
        payload = None
        offset_hz = snippet.offset_hz
        snr = sync.correlation / (1 - sync.correlation)

    burst_start_s = start_s + position_s - REFERENCE_DELAY_S
    span = BurstSpan(burst_start_s, frame.BURST_DURATION_S, tuning_hz + offset_hz, frame.WIDTH_HZ)
    end_s = min(burst_start_s + frame.BURST_DURATION_S, start_s + len(snippet.samples) / sample_rate)
    snr = max(snr, segmenter_snr)
    if payload:
        signal = create_radio_signal(span.center_hz, frame.WIDTH_HZ, snr)
        return [Packet(link_type=LINK_TYPE, payload=payload, offset_s=end_s, signal=signal, span=span)]
    reason = f"a 9 MHz OFDM burst with both DroneID reference symbols (correlation {sync.correlation:.2f})"
    confidence = _HIGH_CONFIDENCE if sync.correlation > _HIGH_CONFIDENCE_CORRELATION else _CONFIDENCE
    return [create_undecoded_detection(span, snr, end_s, reason, confidence)]


def create_undecoded_detection(
    span: BurstSpan, snr: float, end_s: float, reason: str, confidence: float = _CONFIDENCE
) -> Detection:
    """Return the detection of a burst that has the reference symbols. `snr` is linear."""
    return Detection(
        label=LABEL,
        kind="aircraft",
        sensors=("rf",),
        confidence=confidence,
        reason=reason,
        offset_s=end_s,
        signal=create_radio_signal(span.center_hz, frame.WIDTH_HZ, snr),
        spans=(span,),
    )


def list_coverage(models: RfModels) -> Iterator[Coverage]:
    return (Coverage(LABEL, (channel_hz, channel_hz), frame.MIN_WIDTH_HZ) for channel_hz in frame.CHANNELS_HZ)


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    sample_rate = context.geometry.sample_rate
    if sample_rate < frame.MIN_WIDTH_HZ:
        return
    for dtype in dtypes:
        find_chirp(np.zeros((context.geometry.row_samples, 2), dtype), sample_rate)
    noise = 0.1 * np.random.default_rng(0).standard_normal(2 * round(WINDOW_S * sample_rate), np.float32)
    snippet = IqSnippet(from_complex(noise.view(np.complex64), dtypes[0]), sample_rate, 0.0, frame.WIDTH_HZ)
    find_burst(snippet)
    demodulation = demodulate_burst(snippet, SyncResult(correlation=1.0, position_s=LEAD_S, is_mirrored=False))
    coding.decode_block(demodulation.soft_bits)
    coding.compute_crc16(bytes(2))  # decoding reaches it only after a correct CRC-24


SPEC = DetectorSpec(
    create_detector=DroneIdDetector,
    list_coverage=list_coverage,
    warm_up_kernels=_warm_up_kernels,
    dwell_requirements=[DwellRequirement((channel_hz, channel_hz), _MIN_DWELL_S) for channel_hz in frame.CHANNELS_HZ],
    count_descriptions={"droneid_checks_over_budget": "Candidate DroneID bursts that the rate limit skipped"},
)
