"""Control, telemetry and video links that match a link definition.

Timings: each mode's bandwidth, burst duration, repetition interval and hopping are in `records/*.toml`. The shipped
intervals range from 1 ms (ExpressLRS) to 121 ms (SiK). A mode without one is matched by its duty cycle.
A periodic mode is reported after at least six bursts, and then about once a second.

Checked by tests/rf/detectors/test_links.py and tools/evaluate_links.py, on simulated links and on real LTE recordings
that must not alert, and by tools/evaluate_expresslrs.py on real packets. docs/links.md lists the basis of each link.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from dronewatch.results import Detection
from dronewatch.rf.detectors.base import (
    ANY_BAND,
    ClassifiedBursts,
    Coverage,
    Detector,
    DetectorContext,
    DetectorSpec,
    EpochPlan,
    RfModels,
)
from dronewatch.rf.detectors.links.bluetooth_rejection import has_bluetooth_timing, is_on_ble_channels
from dronewatch.rf.detectors.links.burst_history import ENTRY_DTYPE
from dronewatch.rf.detectors.links.matcher import LinkMatcher, count_families
from dronewatch.rf.detectors.links.train_validation import CONFIRM_LOG_ODDS, count_channels
from dronewatch.rf.epoch import IqEpoch
from dronewatch.sources.base import DwellRequirement

# Sub-GHz links have the longest packets, and a sweep step must hold a few of them.
_SUB_GHZ_DWELL = DwellRequirement(band=(0.0, 1e9), min_dwell_s=0.16)
# The minimum sample rate, in bandwidths. A periodic link must show three channels, and an aperiodic link may be up to
# twice as wide as the passband.
_PERIODIC_RATE_FACTOR = 3
_APERIODIC_RATE_FACTOR = 0.5


class LinkDetector(Detector):
    """Runs a `LinkMatcher` on the bursts of each epoch, and requests the classifications that it needs."""

    def __init__(self, context: DetectorContext) -> None:
        links = context.models.links
        self._family_model = context.models.family_model
        self._matcher = LinkMatcher(links, self._family_model.families, context.counts)
        self._row_duration_s = context.geometry.row_samples / context.geometry.sample_rate
        link_families = {name for link in links for mode in link.mode for name in mode.family}
        self._unused_wifi_mask = np.array(
            [name.startswith("wifi") and name not in link_families for name in self._family_model.families]
        )
        self._center_hz: float | None = None
        self._burst_ids = np.zeros(0, np.int64)  # of the last planned epoch

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        if epoch.segment.center_hz != self._center_hz:
            self._center_hz = epoch.segment.center_hz
            self._matcher.resume_aperiodic_modes()
        result = self._matcher.add_bursts(
            epoch.measurements, row_duration_s=self._row_duration_s, is_tuned=bool(epoch.center_hz), now_s=epoch.end_s
        )
        self._burst_ids = result.burst_ids
        classify_indices = result.classify_mask.nonzero()[0]
        if len(classify_indices):
            # Wi-Fi packets have the dimensions of wide modes, and would use up the classification rate limit.
            is_wifi = epoch.find_settled_bursts(self._unused_wifi_mask)
            classify_indices = classify_indices[~is_wifi[classify_indices]]
        return EpochPlan(
            detections=result.detections,
            classify_indices=classify_indices,
            burst_scores=result.log_odds / CONFIRM_LOG_ODDS,
            needs_dwell=result.needs_dwell,
        )

    def apply_classifications(self, bursts: ClassifiedBursts) -> Sequence[Detection]:
        self._matcher.set_families(self._burst_ids[bursts.indices], bursts.class_indices[self._family_model])
        return ()

    def flush_detections(self, end_s: float) -> Sequence[Detection]:
        return self._matcher.flush_detections(end_s)


def _list_coverage(models: RfModels) -> Iterator[Coverage]:
    for link in models.links:
        for mode in link.mode:
            is_periodic = mode.interval_ms is not None
            min_sample_rate = mode.bandwidth[0] * (_PERIODIC_RATE_FACTOR if is_periodic else _APERIODIC_RATE_FACTOR)
            for band in mode.bands or [ANY_BAND]:
                yield Coverage(link.label, band, min_sample_rate, is_hopping=is_periodic and not mode.fixed_channels)


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    """Run the kernels that are called only for a classified burst or a train."""
    matcher = LinkMatcher(context.models.links, context.models.family_model.families, context.counts)
    matcher.set_families(burst_ids=np.zeros(1, np.int64), family_indices=np.zeros(1, np.int64))
    members = np.zeros(2, ENTRY_DTYPE)
    has_bluetooth_timing(members)
    is_on_ble_channels(members)
    count_families(members, np.zeros((1, 1), bool))
    count_channels(members, np.arange(len(members)))


SPEC = DetectorSpec(
    create_detector=LinkDetector,
    list_coverage=_list_coverage,
    warm_up_kernels=_warm_up_kernels,
    dwell_requirements=(_SUB_GHZ_DWELL,),
    count_descriptions={
        "trains_of_another_family": "Pulse trains with a link's timing that were rejected, for the waveform family of "
        "their bursts, as a Bluetooth LE connection or as a subset of a faster transmitter's bursts",
    },
)
