"""LoRa control links under the noise, or with packets that echoes or Wi-Fi break apart: ExpressLRS, mLRS and FrSky R9.

Timings: every mode with a `spreading_factor` in `links/records/*.toml`. The preambles last 0.5 to 10 ms.
A part of each epoch is searched for preambles. Each one predicts its hop's other packets, which are measured on fresh
samples. A link is reported when the packets of several hops fit one mode, and then about once a second.
With an unknown tuning, the bandwidths take turns. Packets are kept by absolute frequency, so a sweep's steps add up.

Checked by tests/rf/detectors/test_weak_lora.py, by tools/evaluate_weak_links.py on simulated links and on real
ExpressLRS packets, and by tools/evaluate_lora_noise.py.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.results import (
    HOPPING_TOLERANCE_HZ,
    MAX_CANDIDATE_FALSE_ALARMS_PER_HOUR,
    MAX_FALSE_ALARMS_PER_HOUR,
    BurstSpan,
    BurstTable,
    Detection,
    LinkCandidate,
    create_radio_signal,
)
from dronewatch.rf.channeliser import Channeliser
from dronewatch.rf.detectors.base import (
    ANY_BAND,
    Coverage,
    Detector,
    DetectorContext,
    DetectorSpec,
    EpochPlan,
    EpochReview,
    RfModels,
)
from dronewatch.rf.detectors.weak_lora.modes import Modulation, list_modulations, mode_overlaps_band
from dronewatch.rf.detectors.weak_lora.payload import PayloadProbe, measure_payload_profile
from dronewatch.rf.detectors.weak_lora.preamble import PreambleProbe, measure_preamble
from dronewatch.rf.detectors.weak_lora.scan import LoraPacket, Probe, Scan, ScanResult
from dronewatch.rf.detectors.weak_lora.search import PreambleSearch
from dronewatch.rf.detectors.weak_lora.trains import MEMORY_S, Train, find_train
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.sample_history import SampleHistory
from dronewatch.rf.token_bucket import TokenBucket
from dronewatch.units import format_hz, format_seconds

_MIN_RATE_BANDWIDTHS = 2  # the passband must hold two channels
# The search's budget. A wider passband receives more of the hops, so it needs a smaller share of the time.
_SEARCHED_SAMPLES_PER_S = 1.6e6
_MAX_SEARCHED_FRACTION = 0.4
_MIN_SEARCH_S = 3.5e-3  # a shorter span is mostly overhead
_GOLDEN_RATIO_FRACTION = 0.618034  # moves the span in each epoch, so that it locks to no packet interval
# After a probable packet, the search has this multiple of its budget for a while, to find the next hops.
_FOCUS_FACTOR = 2.5
_FOCUS_S = 3.0
_FOCUS_TIME_FRACTION = 0.1
_PROBABLE_STATISTIC = 24.0  # noise reaches it about once in 5 minutes
_PROBES_PER_S = 200.0
_PROBE_CAPACITY = 100.0
_MAX_DEFERRED_PROBES = 64
_MAX_PACKET_COUNT = 48  # for each modulation
# A modulation rests after a detection. The burst detector renews its own about once a second.
_REST_S = 1.0
_VISIBLE_REST_S = 2.5
# Packets above this SNR may be visible. The burst detector measures them better, so it has this long to report them.
_VISIBLE_SNR = 0.4
_IMAGE_SOURCE_SNR = 4.0
_VISIBLE_DELAY_S = 1.0
_CONFIDENCE = 0.95


class WeakLoraDetector(Detector):
    """Plans one `Scan` for each epoch, and looks for trains among the packets that the scans return."""

    def __init__(self, context: DetectorContext) -> None:
        self._counts = context.counts
        self._sample_rate = sample_rate = context.geometry.sample_rate
        self._searches = _create_searches(context)
        self._modulations = [modulation for search in self._searches for modulation in search.modulations]
        searched_per_s = min(_SEARCHED_SAMPLES_PER_S, _MAX_SEARCHED_FRACTION * sample_rate)
        self._search_budget = TokenBucket(rate_per_s=searched_per_s, capacity=context.geometry.epoch_samples)
        self._focus_budget = TokenBucket(rate_per_s=_FOCUS_TIME_FRACTION, capacity=2 * _FOCUS_S)  # in seconds
        self._probe_budget = TokenBucket(rate_per_s=_PROBES_PER_S, capacity=_PROBE_CAPACITY)
        self._turn_index = 0
        self._focus: Modulation | None = None
        self._focus_end_s = -math.inf
        self._needs_dwell = False
        self._center_hz: float | None = None
        self._possible_modulations = self._modulations
        self._probes: list[Probe] = []
        self._packets: dict[Modulation, list[LoraPacket]] = defaultdict(list)
        self._profiles: dict[Modulation, dict[float, Array]] = defaultdict(dict)
        self._rest_ends_s: dict[Modulation, float] = defaultdict(lambda: -math.inf)
        self._last_detections: dict[Modulation, Detection] = {}  # by any detector
        self._candidates: list[LinkCandidate] = []  # of the last planned epoch

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        if epoch.segment.center_hz != self._center_hz:
            self._center_hz = center_hz = epoch.segment.center_hz
            self._possible_modulations = [
                each for each in self._modulations if not center_hz or each.is_possible_at(center_hz, self._sample_rate)
            ]
        probes, self._probes = self._probes, []
        if epoch.is_last or epoch.is_overloaded or epoch.noise_floor is None:
            return EpochPlan()
        now_s = epoch.end_s
        awake = [modulation for modulation in self._possible_modulations if self._rest_ends_s[modulation] <= now_s]
        searches = [search for search in self._searches if any(each in awake for each in search.modulations)]
        if not searches:
            return EpochPlan()
        search = searches[self._turn_index % len(searches)]
        start, stop = self._choose_search_range(epoch.channeliser, search, now_s)
        self._probe_budget.refill_tokens(now_s)
        scan = Scan(
            channeliser=epoch.channeliser,
            segment_start_s=epoch.segment.start_s,
            center_hz=epoch.center_hz,
            search=search,
            modulations=[modulation for modulation in search.modulations if modulation in awake and stop > start],
            focus=self._focus if now_s < self._focus_end_s else None,
            search_range=(start, stop),
            probes=[probe for probe in probes if probe.modulation in awake],
            known_packets={modulation: self._get_recent_packets(modulation, now_s) for modulation in awake},
            max_cost=self._probe_budget.token_count,
        )
        needs_dwell, self._needs_dwell = self._needs_dwell, False
        return EpochPlan(analyses=[scan.run], needs_dwell=needs_dwell)

    def apply_analyses(self, results: Sequence[ScanResult], end_s: float) -> Sequence[Detection]:
        (result,) = results
        self._probe_budget.token_count -= result.cost
        self._probes = result.deferred_probes[:_MAX_DEFERRED_PROBES]
        if refused_count := result.refused_count + len(result.deferred_probes) - len(self._probes):
            self._counts["lora_probes_over_budget"] += refused_count
        for packet in result.packets:
            self._packets[packet.modulation] = [*self._packets[packet.modulation], packet]
            if _is_probable_link(packet):
                self._start_focus(packet.modulation, end_s)
        for modulation, preamble_end_s, profile in result.payload_profiles:
            self._profiles[modulation][preamble_end_s] = profile
        changed = [packet.modulation for packet in result.packets] + [entry[0] for entry in result.payload_profiles]
        trains = [train for modulation in dict.fromkeys(changed) for train in self._find_trains(modulation, end_s)]
        return [
            detection
            for train in sorted(trains, key=_estimate_snr, reverse=True)
            if (detection := self._report_train(train, end_s))
        ]

    def review_epoch(self, bursts: BurstTable, detections: Sequence[Detection], end_s: float) -> EpochReview:
        candidates, self._candidates = self._candidates, []
        for detection in detections:
            if any(detection is candidate.detection for candidate in candidates):
                continue
            for modulation in self._modulations:
                if _may_use_modulation(detection, modulation):
                    self._rest_modulation(modulation, end_s + _VISIBLE_REST_S)
                    self._packets[modulation] = []
                    self._last_detections[modulation] = detection
        return EpochReview(candidates=candidates)

    def _report_train(self, train: Train, now_s: float) -> Detection | None:
        """Record `train` as a candidate, and return its detection if it is significant."""
        modulation = train.packets[0].modulation
        if now_s < self._rest_ends_s[modulation]:
            return None
        detection = _create_detection(train, now_s)
        # Modes with one label and modulation differ so little that a weak link may fit either. It keeps its alert.
        last = self._last_detections.get(modulation)
        if last and last.label == detection.label and now_s - last.offset_s < MEMORY_S:
            detection = replace(detection, mode_id=last.mode_id)
        self._candidates.append(LinkCandidate(detection, train.false_alarms_per_hour))
        if train.false_alarms_per_hour > MAX_FALSE_ALARMS_PER_HOUR:
            return None
        self._last_detections[modulation] = detection
        self._rest_modulation(modulation, now_s + _REST_S)
        return detection

    def _choose_search_range(self, channeliser: Channeliser, search: PreambleSearch, now_s: float) -> tuple[int, int]:
        """Return the input samples that the budget allows to search in this epoch. The range may be empty."""
        self._search_budget.refill_tokens(now_s)
        factor = _FOCUS_FACTOR if now_s < self._focus_end_s else 1.0
        available_count = channeliser.stop - channeliser.start
        sample_count = min(available_count, int(factor * self._search_budget.token_count))
        if sample_count < min(available_count, max(_MIN_SEARCH_S, search.max_window_s) * self._sample_rate):
            return channeliser.start, channeliser.start
        self._search_budget.token_count -= sample_count / factor
        self._turn_index += 1
        start = channeliser.start + int(
            self._turn_index * _GOLDEN_RATIO_FRACTION % 1 * (available_count - sample_count)
        )
        return start, start + sample_count

    def _start_focus(self, modulation: Modulation, now_s: float) -> None:
        self._focus_budget.refill_tokens(now_s)
        if now_s >= self._focus_end_s and self._focus_budget.token_count >= _FOCUS_S:
            self._focus_budget.token_count -= _FOCUS_S
            self._focus, self._focus_end_s = modulation, now_s + _FOCUS_S
            self._needs_dwell = True

    def _rest_modulation(self, modulation: Modulation, until_s: float) -> None:
        if modulation is self._focus:
            self._focus_end_s = -math.inf
        self._rest_ends_s[modulation] = max(self._rest_ends_s[modulation], until_s)

    def _get_recent_packets(self, modulation: Modulation, now_s: float) -> list[LoraPacket]:
        """Discard the old packets of `modulation` and their payloads, and return the others in order of time."""
        if self._packets[modulation] or self._profiles[modulation]:
            packets = [packet for packet in self._packets[modulation] if packet.preamble_end_s > now_s - MEMORY_S]
            packets = sorted(packets, key=lambda packet: packet.preamble_end_s)[-_MAX_PACKET_COUNT:]
            profiles = self._profiles[modulation]
            times_s = [packet.preamble_end_s for packet in packets]
            self._profiles[modulation] = {time_s: profiles[time_s] for time_s in times_s if time_s in profiles}
            self._packets[modulation] = packets
        return self._packets[modulation]

    def _find_trains(self, modulation: Modulation, now_s: float) -> Iterator[Train]:
        center_hz = self._center_hz
        modes = [
            mode for mode in modulation.modes if not center_hz or mode_overlaps_band(mode, center_hz, self._sample_rate)
        ]
        recent_packets = self._get_recent_packets(modulation, now_s)
        for direction in (1, -1):
            packets = [packet for packet in recent_packets if packet.direction == direction]
            train = find_train(packets, modes, self._profiles[modulation], self._sample_rate) if packets else None
            if train is None or train.false_alarms_per_hour > MAX_CANDIDATE_FALSE_ALARMS_PER_HOUR:
                continue
            # Packets that have been reported do not renew an alert.
            is_new = train.packets[-1].preamble_end_s > self._rest_ends_s[modulation] - _REST_S
            # The packets of both directions count, because a receiver's image of a strong link is a weak one.
            may_be_visible = _estimate_snr(train) > _VISIBLE_SNR or any(
                packet.snr > _IMAGE_SOURCE_SNR for packet in recent_packets
            )
            if is_new and not (may_be_visible and now_s - recent_packets[0].preamble_end_s < _VISIBLE_DELAY_S):
                yield train


def _create_searches(context: DetectorContext) -> list[PreambleSearch]:
    """Return a search for each bandwidth that the sample rate can receive."""
    return [
        PreambleSearch(context.geometry, list(modulations))
        for bandwidth_hz, modulations in groupby(list_modulations(context.models.links), lambda each: each.bandwidth_hz)
        if context.geometry.sample_rate >= _MIN_RATE_BANDWIDTHS * bandwidth_hz
    ]


def _is_probable_link(packet: LoraPacket) -> bool:
    """Return whether a packet is rare in noise and in everyday traffic, which has one packet in a hop."""
    return packet.is_predicted or (
        packet.statistic > _PROBABLE_STATISTIC and any(mode.packets_per_hop == 1 for mode in packet.modulation.modes)
    )


def _may_use_modulation(detection: Detection, modulation: Modulation) -> bool:
    return any(
        (mode.variant.label, mode.variant.mode_id) == (detection.label, detection.mode_id) for mode in modulation.modes
    )


def _estimate_snr(train: Train) -> float:
    return float(np.median([packet.snr for packet in train.packets]))


def _create_detection(train: Train, now_s: float) -> Detection:
    mode = train.mode
    definition = mode.variant.mode
    modulation = train.packets[0].modulation
    snr = _estimate_snr(train)
    snr_db = round(10 * math.log10(snr))
    preamble_s = definition.preamble_symbols * modulation.symbol_s
    level = f"{-snr_db} dB under the noise" if snr_db < 0 else "found by dechirping"
    reason = (
        f"{len(train.packets)} LoRa preambles (SF{modulation.spreading_factor}, {format_hz(modulation.bandwidth_hz)}), "
        f"{level}, on a {format_seconds(mode.interval_s)} grid over {train.channel_count} channels"
    )
    center_hz = float(np.median([packet.center_hz for packet in train.packets]))
    return Detection(
        label=mode.variant.label,
        kind=definition.kind,
        sensors=("rf",),
        confidence=_CONFIDENCE,
        reason=f"{reason} ({definition.name})" if definition.name else reason,
        offset_s=now_s,
        signal=create_radio_signal(center_hz, modulation.bandwidth_hz, snr),
        spans=tuple(
            BurstSpan(
                start_s=packet.preamble_end_s - preamble_s,
                duration_s=mode.duration_s,
                center_hz=packet.center_hz,
                width_hz=modulation.bandwidth_hz,
            )
            for packet in train.packets
        ),
        mode_id=mode.variant.mode_id,
        instance_index=1,
        association_tolerance_hz=HOPPING_TOLERANCE_HZ,
        may_change_channel=True,
    )


def _list_coverage(models: RfModels) -> Iterator[Coverage]:
    for modulation in list_modulations(models.links):
        min_sample_rate = _MIN_RATE_BANDWIDTHS * modulation.bandwidth_hz
        for mode in modulation.modes:
            for band in mode.variant.usual_bands or [ANY_BAND]:
                yield Coverage(mode.variant.label, band, min_sample_rate, is_hopping=True)


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    """Run every kernel and FFT size of each modulation, on silence."""
    geometry = context.geometry
    for search in _create_searches(context):
        history = SampleHistory(1)
        history.append_samples(np.zeros((int((search.max_window_s + 2e-3) * geometry.sample_rate), 2), dtypes[0]))
        channeliser = Channeliser(geometry, history, None)
        search.find_hits(channeliser, search.modulations, channeliser.start, channeliser.stop)
        for modulation in search.modulations:
            search.find_hits(channeliser, [modulation], channeliser.start, channeliser.stop, modulation)
            measure_preamble(channeliser, PreambleProbe(modulation, 1, 0.0, 0.0, 0.0, 1, modulation.symbol_s, 0.0))
            preamble_end_s = -PayloadProbe(modulation, 1, 0.0, 0.0).start_s
            measure_payload_profile(channeliser, PayloadProbe(modulation, 1, 0.0, preamble_end_s))


SPEC = DetectorSpec(
    create_detector=WeakLoraDetector,
    list_coverage=_list_coverage,
    warm_up_kernels=_warm_up_kernels,
    count_descriptions={
        "lora_probes_over_budget": "Possible LoRa preambles that were not measured, because of the rate limit",
    },
)
