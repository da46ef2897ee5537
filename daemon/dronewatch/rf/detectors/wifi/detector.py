"""Wi-Fi: the channels in the passband, the receiver of each physical layer, and their frames as packets.

The decoders find Remote ID and the network names of drones in those packets, and discard the rest.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter

import numpy as np

from dronewatch.decoders.remote_id.decoder import LABEL as REMOTE_ID_LABEL
from dronewatch.decoders.wifi_drone.decoder import LABEL as WIFI_DRONE_LABEL
from dronewatch.protocols.ieee80211 import CHANNEL_CENTERS_HZ, CHANNEL_WIDTH_HZ, LINK_TYPE, create_signal
from dronewatch.results import BurstSpan, BurstTable, Detection, Packet, convert_snr_to_db
from dronewatch.rf.detectors.base import (
    Coverage,
    Detector,
    DetectorContext,
    DetectorSpec,
    EpochPlan,
    EpochReview,
    RfModels,
)
from dronewatch.rf.detectors.wifi import dsss
from dronewatch.rf.detectors.wifi.ofdm import receiver as ofdm
from dronewatch.rf.detectors.wifi.receiver import ReceivedFrame, ReceiverSpec, SearchResult
from dronewatch.rf.epoch import IqEpoch
from dronewatch.sources.base import DwellRequirement
from dronewatch.sources.sweep import MAX_TUNINGS

RECEIVER_SPECS: Sequence[ReceiverSpec] = (ofdm.SPEC, dsss.SPEC)
# Lower rates cut off so many OFDM carriers that the range is much shorter.
_COVERAGE_SAMPLE_RATE = 16e6
_OFDM_HALF_WIDTH_HZ = 8.3e6
# A sweep's dwell time on each Remote ID channel. DJI sends a beacon on 6 every 0.21 to 0.24 s. Fewer aircraft use 149,
# so its dwell holds one beacon at an access point's usual interval.
_CHANNEL_DWELLS_S = {6: 0.26, 149: 0.11}


class WifiDetector(Detector):
    def __init__(self, context: DetectorContext) -> None:
        self._counts = context.counts
        self._receivers = [(spec, spec.create_receiver(context)) for spec in _select_receiver_specs(context)]
        # Of the last planned epoch.
        self._search_counts: list[int] = []  # for each receiver
        self._tuning_hz = 0.0

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        searches = []
        for spec, receiver in self._receivers:
            max_offset_hz = epoch.geometry.sample_rate / 2 - spec.min_edge_distance_hz
            offsets_hz = _list_channel_offsets(epoch.segment.center_hz, max_offset_hz)
            searches.append(receiver.plan_searches(epoch, offsets_hz) if offsets_hz else ())
        self._search_counts = list(map(len, searches))
        self._tuning_hz = epoch.center_hz
        return EpochPlan(analyses=[search for receiver_searches in searches for search in receiver_searches])

    def apply_analyses(self, results: Sequence[SearchResult], end_s: float) -> Sequence[Packet]:
        first_index = 0
        for (_, receiver), search_count in zip(self._receivers, self._search_counts, strict=True):
            if search_count:
                receiver.apply_results(results[first_index : first_index + search_count])
            first_index += search_count
        frames: list[ReceivedFrame] = []
        for result in results:
            self._counts.update(result.counts)
            frames += result.frames
        return [_create_packet(received, self._tuning_hz) for received in _remove_duplicates(frames)]

    def review_epoch(self, bursts: BurstTable, detections: Sequence[Detection], end_s: float) -> EpochReview:
        packets = (detection.packet for detection in detections)
        if payloads := [packet.payload for packet in packets if packet and packet.link_type == LINK_TYPE]:
            for _, receiver in self._receivers:
                receiver.mark_drone_frames(payloads)
        return EpochReview()


def _select_receiver_specs(context: DetectorContext) -> list[ReceiverSpec]:
    return [spec for spec in RECEIVER_SPECS if context.geometry.sample_rate >= spec.min_sample_rate]


@lru_cache(2 * MAX_TUNINGS)
def _list_channel_offsets(tuning_hz: float | None, max_offset_hz: float) -> tuple[float, ...]:
    """Return the channels' centres relative to `tuning_hz`, ascending. An unknown tuning is taken to be a centre."""
    if not tuning_hz:
        return (0.0,)
    offsets_hz = (float(center_hz - tuning_hz) for center_hz in CHANNEL_CENTERS_HZ.values())
    return tuple(sorted(offset_hz for offset_hz in offsets_hz if abs(offset_hz) <= max_offset_hz))


def _remove_duplicates(frames: Sequence[ReceivedFrame]) -> list[ReceivedFrame]:
    """Return `frames` in order of time. Of those with one payload that overlap in time, the strongest is kept."""
    kept: dict[bytes, list[ReceivedFrame]] = {}
    for received in sorted(frames, key=attrgetter("snr"), reverse=True):
        others = kept.setdefault(received.payload, [])
        if all(abs(received.start_s - other.start_s) > received.duration_s / 2 for other in others):
            others.append(received)
    return sorted((received for group in kept.values() for received in group), key=attrgetter("start_s"))


def _create_packet(received: ReceivedFrame, tuning_hz: float) -> Packet:
    center_hz = float(round(tuning_hz + received.offset_hz))
    return Packet(
        link_type=LINK_TYPE,
        payload=received.payload,
        offset_s=received.start_s + received.duration_s,
        signal=create_signal(center_hz, snr_db=convert_snr_to_db(received.snr)),
        span=BurstSpan(received.start_s, received.duration_s, center_hz, CHANNEL_WIDTH_HZ),
        phy=received.phy,
    )


def _list_coverage(models: RfModels) -> Iterator[Coverage]:
    distance_hz = max(spec.min_edge_distance_hz for spec in RECEIVER_SPECS)
    return (
        Coverage(label, (hz, hz), _COVERAGE_SAMPLE_RATE, link_type=LINK_TYPE, min_edge_distance_hz=distance_hz)
        for label in (REMOTE_ID_LABEL, WIFI_DRONE_LABEL)
        for hz in CHANNEL_CENTERS_HZ.values()
    )


def _list_dwell_requirements() -> list[DwellRequirement]:
    requirements = []
    for channel, dwell_s in _CHANNEL_DWELLS_S.items():
        center_hz = CHANNEL_CENTERS_HZ[channel]
        band = (center_hz - _OFDM_HALF_WIDTH_HZ, center_hz + _OFDM_HALF_WIDTH_HZ)
        requirements.append(DwellRequirement(band, dwell_s, needs_whole_band=True))
    return requirements


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    for spec in _select_receiver_specs(context):
        spec.warm_up_kernels(context, dtypes)


SPEC = DetectorSpec(
    create_detector=WifiDetector,
    list_coverage=_list_coverage,
    warm_up_kernels=_warm_up_kernels,
    dwell_requirements=_list_dwell_requirements(),
    count_descriptions={key: text for spec in RECEIVER_SPECS for key, text in spec.count_descriptions.items()},
)
