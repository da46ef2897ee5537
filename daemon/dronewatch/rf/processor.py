"""The processor of an IQ source: it segments samples into bursts, classifies them and runs the detectors."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dronewatch.decoders.registry import decode_packet
from dronewatch.dsp.arrays import Array, Records
from dronewatch.dsp.sample_formats import estimate_clipped_fraction
from dronewatch.dsp.stft import StftGeometry
from dronewatch.inference.family_model import UNKNOWN_FAMILY
from dronewatch.results import (
    NO_SIGNAL_DBFS,
    BurstTable,
    Detection,
    EmitterMeasurement,
    EpochResult,
    FusionFeatureVector,
    LinkCandidate,
    Packet,
    RfFusionInput,
)
from dronewatch.rf.burst_classifier import ClassificationScheduler, ClassIndices, create_classification_job
from dronewatch.rf.burst_measurements import create_burst_messages, measure_bursts, select_signal_bursts
from dronewatch.rf.channeliser import Channeliser
from dronewatch.rf.deduplication import DetectionDeduplicator
from dronewatch.rf.detectors.base import ClassifiedBursts, DetectorContext, EpochPlan, RfModels
from dronewatch.rf.detectors.registry import load_detector_specs
from dronewatch.rf.emitters import EmitterTable
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.fusion_features import FusionBurstSelector, create_fusion_job
from dronewatch.rf.sample_history import SampleHistory
from dronewatch.rf.segmentation.bursts import MAX_BURST_DURATION_S
from dronewatch.rf.segmentation.segmenter import Segmenter
from dronewatch.sources.base import CaptureSegment, SampleBlock, Source


@dataclass(frozen=True)
class _PendingEpoch:
    """An epoch whose jobs have been submitted. It refers to no buffer that the next epoch overwrites."""

    end_s: float
    center_hz: float
    level_dbfs: float
    clipped_fraction: float
    score: float
    bursts: Records
    measurements: Records
    emitter_indices: Array
    classified_indices: Array
    plans: Sequence[EpochPlan]
    detection_futures: Sequence[Future[Sequence[Detection | Packet]]]
    analysis_futures: Sequence[Sequence[Future[Any]]]  # for each detector
    classification_future: Future[ClassIndices] | None
    fusion_future: Future[list[FusionFeatureVector]] | None


class IqProcessor:
    """Does the inexpensive work for every burst on the calling thread, and submits the expensive work to `executor`.

    The results of an epoch are always merged just before the next epoch is planned, so they depend only on the samples
    and not on the timing of the workers. `on_epoch` receives each epoch that has new samples.
    """

    def __init__(
        self,
        source: Source,
        models: RfModels,
        executor: Executor,
        *,
        with_fusion_features: bool = False,
        on_epoch: Callable[[IqEpoch], None] | None = None,
    ) -> None:
        self.geometry = StftGeometry.from_sample_rate(source.sample_rate)
        self.epoch_samples = self.geometry.epoch_samples
        self.counts: Counter[str] = Counter()
        self._executor = executor
        self._on_epoch = on_epoch
        self._decoders = models.decoders

        context = DetectorContext(self.geometry, models, self.counts)
        self._detectors = [spec.create_detector(context) for spec in load_detector_specs()]
        self._family_model = models.family_model
        self._classifier_models = [models.family_model]
        for detector in self._detectors:
            self._classifier_models += detector.extra_models
        self._is_noise_family = np.isin(self._family_model.families, ("noise", UNKNOWN_FAMILY))

        self._segmenter = Segmenter(self.geometry, source.dtype, self.counts)
        self._emitters = EmitterTable(len(self._family_model.families))
        self._scheduler = ClassificationScheduler(self.counts)
        self._fusion_selector = FusionBurstSelector() if with_fusion_features else None
        self._deduplicator = DetectionDeduplicator()
        self._segment: CaptureSegment | None = None
        self._history = SampleHistory(0)
        self._channeliser: Channeliser | None = None
        self._clipped_fraction = 0.0
        self._pending: _PendingEpoch | None = None

    def process_block(self, block: SampleBlock, *, is_overloaded: bool = False) -> Iterator[EpochResult]:
        """Process one epoch, or the shorter end of a segment, and yield the results of the epochs before it.

        If `is_overloaded`, no burst is classified, no fusion features are computed, and the costly searches under the
        noise are omitted.
        """
        if block.segment is not self._segment:
            yield from self._end_segment()
            self._start_segment(block.segment)
        self._history.append_samples(block.samples)
        self._clipped_fraction = estimate_clipped_fraction(block.samples)
        bursts = self._segmenter.process_epoch(block.samples)
        yield from self._process_bursts(block.segment, bursts, is_overloaded=is_overloaded)

    def flush_results(self, *, is_final: bool) -> Iterator[EpochResult]:
        """Wait for the jobs of the latest epoch and yield its result, which the next block would otherwise yield.

        `is_final` means that the samples have ended: open bursts and the detectors' pending detections are included.
        """
        if is_final:
            yield from self._end_segment()
        result = self._merge_pending_epoch()
        if result is None:
            return
        if is_final:
            detections = list(result.detections)
            for detector in self._detectors:
                detections += detector.flush_detections(result.end_s)
            result = replace(result, detections=detections)
        yield result

    def _start_segment(self, segment: CaptureSegment) -> None:
        self._segment = segment
        # The history covers the longest burst, which may be completed an epoch later than it ends.
        self._history = SampleHistory(int(MAX_BURST_DURATION_S * self.geometry.sample_rate) + 2 * self.epoch_samples)
        self._channeliser = None
        self._segmenter.start_segment(segment.center_hz)

    def _end_segment(self) -> Iterator[EpochResult]:
        if self._segment is not None:
            yield from self._process_bursts(self._segment, self._segmenter.flush_bursts(), is_last=True)
            self._segment = None

    def _process_bursts(
        self, segment: CaptureSegment, bursts: Records, *, is_overloaded: bool = False, is_last: bool = False
    ) -> Iterator[EpochResult]:
        """Yield the result of the previous epoch, and then submit the jobs of the epoch that completed `bursts`."""
        previous_result = self._merge_pending_epoch()  # first, because emitter assignment uses its votes
        sample_rate = self.geometry.sample_rate
        center_hz = segment.center_hz or 0.0
        end_s = segment.start_s + self._history.stop / sample_rate
        assignment = self._emitters.assign_emitters(bursts, center_hz=center_hz, sample_rate=sample_rate, now_s=end_s)
        self._channeliser = Channeliser(self.geometry, self._history, self._segmenter.noise_floor, self._channeliser)
        epoch = IqEpoch(
            geometry=self.geometry,
            segment=segment,
            history=self._history,
            bursts=bursts,
            measurements=measure_bursts(bursts, segment.start_s, center_hz, sample_rate),
            power=self._segmenter.power,
            wideband_levels=self._segmenter.wideband_levels,
            origin_sample=self._segmenter.origin_sample,
            noise_floor=self._segmenter.noise_floor,
            is_last=is_last,
            emitter_indices=assignment.emitter_indices,
            emitters=self._emitters,
            channeliser=self._channeliser,
            is_overloaded=is_overloaded,
        )
        if self._on_epoch and not is_last:
            self._on_epoch(epoch)
        if previous_result is not None:
            yield previous_result
        self._pending = self._submit_jobs(epoch, assignment.priorities)

    def _submit_jobs(self, epoch: IqEpoch, priorities: Array) -> _PendingEpoch:
        end_s = epoch.end_s
        is_overloaded = epoch.is_overloaded
        if is_overloaded:
            self.counts["weak_searches_shed"] += 1
        plans = []
        detection_futures = []
        analysis_futures = []
        burst_scores = np.zeros(len(epoch.bursts))
        for detector in self._detectors:
            plan = detector.plan_epoch(epoch)
            plans.append(plan)
            for job in plan.jobs:
                detection_futures.append(self._executor.submit(job))
            analysis_futures.append([self._executor.submit(analysis) for analysis in plan.analyses])
            if plan.burst_scores is not None:
                burst_scores = np.maximum(burst_scores, plan.burst_scores)

        self.counts["bursts"] += len(epoch.bursts)
        requests = [plan.classify_indices for plan in plans]
        classified_indices = self._scheduler.select_bursts(priorities, requests, end_s, is_overloaded=is_overloaded)
        classification_future = None
        if len(classified_indices):
            self._emitters.mark_submitted(epoch.emitter_indices[classified_indices], end_s)
            classification_job = create_classification_job(epoch, classified_indices, self._classifier_models)
            classification_future = self._executor.submit(classification_job)

        fusion_future = None
        if self._fusion_selector and not is_overloaded:
            selected = self._fusion_selector.select_bursts(
                epoch.measurements, epoch.emitter_indices, burst_scores, end_s
            )
            if selected:
                fusion_future = self._executor.submit(create_fusion_job(epoch, selected))

        floor = epoch.noise_floor
        return _PendingEpoch(
            end_s=end_s,
            center_hz=epoch.center_hz,
            level_dbfs=NO_SIGNAL_DBFS if floor is None else 10 * math.log10(floor.reference_power),
            clipped_fraction=self._clipped_fraction,
            score=max(burst_scores.tolist(), default=0.0),
            bursts=epoch.bursts,
            measurements=epoch.measurements,
            emitter_indices=epoch.emitter_indices,
            classified_indices=classified_indices,
            plans=plans,
            detection_futures=detection_futures,
            analysis_futures=analysis_futures,
            classification_future=classification_future,
            fusion_future=fusion_future,
        )

    def _merge_pending_epoch(self) -> EpochResult | None:
        """Wait for the pending epoch's jobs and return its result, or None if no epoch is pending."""
        pending = self._pending
        if pending is None:
            return None
        self._pending = None

        job_detections = self._decode_packets(item for future in pending.detection_futures for item in future.result())
        detections = self._deduplicator.remove_duplicates(job_detections)
        for detector, futures in zip(self._detectors, pending.analysis_futures, strict=True):
            if futures:
                results = [future.result() for future in futures]
                detections += self._decode_packets(detector.apply_analyses(results, pending.end_s))
        if pending.classification_future:
            class_indices = pending.classification_future.result()
            family_indices = class_indices[self._family_model]
            detections += self._apply_classifications(pending, class_indices)
        else:
            family_indices = np.empty(0, np.int64)
        for plan in pending.plans:
            detections += plan.detections

        bursts = self._create_burst_table(pending, family_indices)
        emitters: list[EmitterMeasurement] = []
        candidates: list[LinkCandidate] = []
        for review in [detector.review_epoch(bursts, detections, pending.end_s) for detector in self._detectors]:
            detections += review.detections
            emitters += review.emitters
            candidates += review.candidates
        fusion_input = None
        if self._fusion_selector:
            fusion_input = RfFusionInput(pending.fusion_future.result() if pending.fusion_future else (), candidates)
        return EpochResult(
            end_s=pending.end_s,
            detections=detections,
            level_dbfs=pending.level_dbfs,
            clipped_fraction=pending.clipped_fraction,
            score=pending.score,
            center_hz=pending.center_hz,
            needs_dwell=any(plan.needs_dwell for plan in pending.plans),
            bursts=bursts,
            emitters=emitters,
            fusion_input=fusion_input,
            create_details=partial(create_burst_messages, bursts),
        )

    def _decode_packets(self, items: Iterable[Detection | Packet]) -> list[Detection]:
        """Replace each packet with its detection, or omit it if it is not a drone's."""
        decoded = (
            decode_packet(item, self._decoders, self.counts) if isinstance(item, Packet) else item for item in items
        )
        return [detection for detection in decoded if detection]

    def _apply_classifications(self, pending: _PendingEpoch, class_indices: ClassIndices) -> list[Detection]:
        measurements = pending.measurements.take(pending.classified_indices)
        measurements["family"] = class_indices[self._family_model]
        bursts = ClassifiedBursts(pending.classified_indices, measurements, class_indices, pending.end_s)
        return [detection for detector in self._detectors for detection in detector.apply_classifications(bursts)]

    def _create_burst_table(self, pending: _PendingEpoch, classified_families: Array) -> BurstTable:
        """Count the votes of the classified bursts, and return the bursts that are signals, with their families."""
        families = self._emitters.resolve_families(
            pending.emitter_indices, pending.classified_indices, classified_families
        )
        signals = select_signal_bursts(
            pending.measurements, pending.bursts, families, self._is_noise_family, self.geometry.sample_rate
        )
        self.counts["bursts_that_were_noise"] += len(pending.measurements) - len(signals)
        return BurstTable(signals, self._family_model.families)
