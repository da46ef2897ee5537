"""FSK hoppers whose packets are too weak to be segmented as bursts.

In blocks of 0.3 s, the spectrogram is filtered with a box that matches one hop of each mode, and the filter's peaks are
folded over the mode's interval. A grid that is found in one block is tested on the following ones: by the fraction of
their peaks that it predicts, and then by the timing, channels, duration and width of those peaks.
The timings are those of links/records/*.toml. A link is reported after 0.6 to 3 s, and then about once a second.
Nothing is searched if the tuning is unknown, or is outside a mode's bands.

Checked by tests/rf/detectors/test_weak_fsk.py and tools/evaluate_weak_links.py, on a real ExpressLRS packet, on
simulated links, and on simulated traffic and real recordings that must not alert.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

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
from dronewatch.rf.detectors.base import (
    Coverage,
    Detector,
    DetectorContext,
    DetectorSpec,
    EpochPlan,
    EpochReview,
    RfModels,
)
from dronewatch.rf.detectors.weak_fsk import kernels
from dronewatch.rf.detectors.weak_fsk.templates import (
    HopTemplate,
    count_pooled_rows,
    get_min_sample_rate,
    list_searchable_modes,
)
from dronewatch.rf.detectors.weak_fsk.tracks import (
    MAX_TRACK_BLOCKS,
    CellBlock,
    HopTrack,
    SlotGrid,
    compute_evidence,
    find_peaks,
)
from dronewatch.rf.detectors.weak_fsk.validation import LinkMeasurement, Rejection, validate_track
from dronewatch.rf.epoch import IqEpoch
from dronewatch.sources.sweep import MAX_TUNINGS
from dronewatch.units import format_hz, format_seconds

_BLOCK_S = 0.32
# The end of a segment is searched only if it is this long. A shorter block holds too few hops to show a grid.
_MIN_BLOCK_S = 0.07
# Every mode is searched in every block, so this limit bounds the CPU time per sample. Ten modes are shipped.
_MAX_MODE_COUNT = 16
_CONFIDENCE = 0.9
_REPORT_INTERVAL_S = 0.9
# A label is not searched for this long after another detector reports it, and its other modes after this one does.
_SUSPENSION_S = 3.0
# A mode requests no dwell at a tuning for this long after a rejection there.
_DWELL_BACKOFF_S = 60.0


@dataclass
class _TuningState:
    tracks: list[HopTrack]
    rejection_times_s: dict[HopTrack, float] = field(default_factory=dict)


class WeakFskDetector(Detector):
    """Collects each epoch's rows into blocks, and runs a `HopTrack` for each mode of the tuning on them."""

    def __init__(self, context: DetectorContext) -> None:
        geometry = self._geometry = context.geometry
        self._counts = context.counts
        templates = (HopTemplate.from_variant(mode, geometry) for mode in list_searchable_modes(context.models.links))
        self._templates = [template for template in templates if template]
        if len(self._templates) > _MAX_MODE_COUNT:
            self._counts["weak_fsk_modes_over_budget"] += len(self._templates) - _MAX_MODE_COUNT
            del self._templates[_MAX_MODE_COUNT:]
        self._pooled_rows = count_pooled_rows(geometry)
        self._row_s = self._pooled_rows * geometry.row_samples / geometry.sample_rate
        epoch_rows = geometry.epoch_rows // self._pooled_rows
        self._block_rows = epoch_rows * max(1, round(_BLOCK_S / self._row_s / epoch_rows))
        max_rows = self._block_rows + epoch_rows
        self._cells = np.zeros((max_rows, geometry.bin_count), np.float32)
        self._integral = np.zeros((max_rows + 1, geometry.bin_count + 1), np.float32)

        self._tunings: dict[float, _TuningState] = {}  # least recently used first
        self._tuning = _TuningState([])
        self._segment_index = 0
        self._is_new_segment = True
        self._first_row = 0  # of the block, in its segment
        self._row_count = 0
        self._latest_detections: dict[tuple[str, str], Detection] = {}  # by label and mode, of this detector
        self._other_detections: dict[tuple[str, str], Detection] = {}  # likewise, of the others
        self._labels = {template.variant.label for template in self._templates}
        self._candidates: list[LinkCandidate] = []

    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        if self._is_new_segment:
            self._start_segment(epoch.center_hz)
        self._is_new_segment = epoch.is_last
        if not self._tuning.tracks:
            return EpochPlan()
        if not epoch.is_last:
            self._append_rows(epoch)
        if self._row_count < (_MIN_BLOCK_S / self._row_s if epoch.is_last else self._block_rows):
            return EpochPlan()
        plan = self._process_block(epoch)
        self._first_row += self._row_count
        self._row_count = 0
        return plan

    def review_epoch(self, bursts: BurstTable, detections: Sequence[Detection], end_s: float) -> EpochReview:
        for detection in detections:
            key = (detection.label, detection.mode_id)
            if detection.label in self._labels and detection is not self._latest_detections.get(key):
                self._other_detections[key] = detection
        candidates, self._candidates = self._candidates, []
        return EpochReview(candidates=candidates)

    def _start_segment(self, center_hz: float) -> None:
        state = self._tunings.pop(center_hz, None)
        if state is None:
            sample_rate = self._geometry.sample_rate
            templates = [item for item in self._templates if center_hz and item.is_in_passband(center_hz, sample_rate)]
            state = _TuningState([HopTrack(template) for template in templates])
        self._tuning = self._tunings[center_hz] = state
        if len(self._tunings) > MAX_TUNINGS:
            del self._tunings[next(iter(self._tunings))]
        self._segment_index += 1
        self._first_row = self._row_count = 0

    def _append_rows(self, epoch: IqEpoch) -> None:
        row_samples = self._geometry.row_samples
        next_row = self._first_row + self._row_count
        new_count = epoch.history.stop // (row_samples * self._pooled_rows) - next_row
        cells = self._cells[self._row_count :][:new_count]
        self._row_count += len(cells)
        start = next_row * self._pooled_rows - epoch.origin_sample // row_samples
        rows = slice(start, start + len(cells) * self._pooled_rows)
        if epoch.noise_floor is None:
            cells[:] = 0
        elif len(cells):
            kernels.pool_rows(epoch.power[rows], epoch.noise_floor.bin_powers, epoch.wideband_levels[rows], cells)

    def _process_block(self, epoch: IqEpoch) -> EpochPlan:
        block = CellBlock(
            self._cells[: self._row_count],
            self._integral[: self._row_count + 1],
            self._segment_index,
            self._first_row,
            lowest_bin_hz=epoch.center_hz + self._geometry.get_offset_hz(0.0),
        )
        # For each mode, a track of any length can end with this block.
        hypotheses_per_hour = 3600 / (self._row_count * self._row_s) * MAX_TRACK_BLOCKS * len(self._tuning.tracks)
        kernels.blank_strong_cells(block.cells)
        kernels.integrate_excess(block.cells, block.integral)
        candidates: dict[str, LinkCandidate] = {}  # by label: a link may also fit a similar mode, but less well
        needs_dwell = False
        for track in self._tuning.tracks:
            if self._is_suspended(track.template, epoch):
                track.clear_candidate()
                continue
            track.add_block(block, find_peaks(block, track.template, self._counts))
            false_alarms_per_hour = hypotheses_per_hour * math.exp(-compute_evidence(track.blocks))
            if track.grid is None or false_alarms_per_hour > MAX_CANDIDATE_FALSE_ALARMS_PER_HOUR:
                continue
            result = validate_track(track, track.grid)
            if isinstance(result, LinkMeasurement):
                candidate = LinkCandidate(
                    self._create_detection(epoch, track, track.grid, result), false_alarms_per_hour
                )
                best = candidates.setdefault(candidate.detection.label, candidate)
                if false_alarms_per_hour < best.false_alarms_per_hour:
                    candidates[candidate.detection.label] = candidate
                if false_alarms_per_hour <= MAX_FALSE_ALARMS_PER_HOUR:
                    continue
            elif result is not Rejection.TOO_FEW_HITS or len(track.blocks) == MAX_TRACK_BLOCKS:
                self._reject_track(track, epoch.end_s)
            needs_dwell |= epoch.end_s - self._tuning.rejection_times_s.get(track, -math.inf) > _DWELL_BACKOFF_S
        self._candidates = list(candidates.values())
        return EpochPlan(detections=self._select_due_detections(), needs_dwell=needs_dwell)

    def _reject_track(self, track: HopTrack, now_s: float) -> None:
        """Record a failed test. A track that is not yet of full length continues, because its tests are noisier."""
        self._tuning.rejection_times_s[track] = now_s
        if len(track.blocks) == MAX_TRACK_BLOCKS:
            self._counts["weak_fsk_rejected_grids"] += 1
            track.clear_candidate()

    def _is_suspended(self, template: HopTemplate, epoch: IqEpoch) -> bool:
        """Return whether the label is reported in this band by another detector, or by this one in another mode."""
        variant = template.variant
        other_modes = [item for item in self._latest_detections.values() if item.mode_id != variant.mode_id]
        return any(
            detection.label == variant.label
            and epoch.end_s - detection.offset_s < _SUSPENSION_S
            and detection.signal is not None
            and abs(detection.signal.center_hz - epoch.center_hz) < HOPPING_TOLERANCE_HZ
            for detection in (*self._other_detections.values(), *other_modes)
        )

    def _select_due_detections(self) -> list[Detection]:
        """Return the candidates that are above the threshold, unless their mode has just been reported."""
        detections = []
        for detection, false_alarms_per_hour in self._candidates:
            key = (detection.label, detection.mode_id)
            latest = self._latest_detections.get(key)
            is_due = latest is None or detection.offset_s - latest.offset_s >= _REPORT_INTERVAL_S
            if is_due and false_alarms_per_hour <= MAX_FALSE_ALARMS_PER_HOUR:
                self._latest_detections[key] = detection
                detections.append(detection)
        return detections

    def _create_detection(self, epoch: IqEpoch, track: HopTrack, grid: SlotGrid, link: LinkMeasurement) -> Detection:
        variant = track.template.variant
        mode = variant.mode
        blocks = [block for block in track.blocks if block.segment_index == self._segment_index]
        rows = np.concatenate([block.hits.rows for block in blocks])
        starts_s = epoch.segment.start_s + (rows - grid.get_errors(rows) + link.start_rows) * self._row_s
        centers_hz = np.concatenate([block.hits.centers_hz for block in blocks])
        interval_s = grid.period * self._row_s / (mode.packets_per_hop or 1)
        return Detection(
            label=variant.label,
            kind=mode.kind,
            sensors=("rf",),
            confidence=_CONFIDENCE,
            reason=f"{link.hit_count} hops under the noise, with packets of {format_seconds(link.duration_s)} and "
            f"{format_hz(link.width_hz, digits=2)} on a {format_seconds(interval_s)} grid over {link.channel_count} "
            f"channels{f' ({mode.name})' if mode.name else ''}",
            offset_s=epoch.end_s,
            signal=create_radio_signal(link.center_hz, link.width_hz, link.snr),
            spans=tuple(
                BurstSpan(start_s, link.duration_s, center_hz, link.width_hz)
                for start_s, center_hz in zip(starts_s.tolist(), centers_hz.tolist(), strict=True)
            ),
            mode_id=variant.mode_id,
            instance_index=1,
            association_tolerance_hz=HOPPING_TOLERANCE_HZ,
            may_change_channel=True,
        )


def _list_coverage(models: RfModels) -> Iterator[Coverage]:
    for variant in list_searchable_modes(models.links):
        for band in variant.usual_bands:
            yield Coverage(variant.label, band, get_min_sample_rate(variant.mode), is_hopping=True)


def _warm_up_kernels(context: DetectorContext, dtypes: Sequence[np.dtype]) -> None:
    """Run every kernel: none runs before the end of the first block, or outside the bands of the modes."""
    cells = np.ones((2, 2), np.float32)
    integral = np.zeros((3, 3), np.float32)
    peaks = np.zeros((1, 3))
    kernels.pool_rows(cells.copy(), np.ones(2, np.float32), cells.copy(), cells)
    kernels.blank_strong_cells(cells)
    kernels.integrate_excess(cells, integral)
    kernels.find_box_peaks(integral, (1, 1), 0, 1, 1.0, peaks)
    kernels.find_local_maxima(peaks, 1, 1)
    kernels.fold_times(np.ones(1), np.ones(1), np.ones(1), 1, 1)
    kernels.stack_patches(cells, np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros((2, 1, 1), np.float32))


SPEC = DetectorSpec(
    create_detector=WeakFskDetector,
    list_coverage=_list_coverage,
    warm_up_kernels=_warm_up_kernels,
    count_descriptions={
        "weak_fsk_blocks_with_too_many_peaks": "Blocks of 0.3 s whose end was not searched for one FSK mode under the "
        "noise, because the limit on peaks was reached",
        "weak_fsk_modes_over_budget": f"FSK modes that are not searched under the noise, because {_MAX_MODE_COUNT} "
        "others are",
        "weak_fsk_rejected_grids": "Weak pulse trains on the interval of an FSK link that were rejected for their "
        "timing, channels, duration, width or level",
    },
)
