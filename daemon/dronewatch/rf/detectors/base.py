"""The interface of an IQ detector. A detector is one module that exports `SPEC`, and one line in `registry.py`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dronewatch.decoders.base import PacketDecoder
from dronewatch.dsp.arrays import Array, Records
from dronewatch.dsp.stft import StftGeometry
from dronewatch.inference.custom_model import CustomModel
from dronewatch.inference.family_model import FamilyModel
from dronewatch.results import BurstTable, Detection, EmitterMeasurement, LinkCandidate, Packet
from dronewatch.rf.detectors.links.definition import LinkDefinition
from dronewatch.rf.epoch import IqEpoch
from dronewatch.sources.base import DwellRequirement

ANY_BAND = (0.0, 1e12)

# Work for a worker thread. It owns its samples and shares no mutable state. Its packets go to the decoders.
Job = Callable[[], Sequence[Detection | Packet]]


class RfModels(NamedTuple):
    """The models and link definitions that all receivers of a node share."""

    family_model: FamilyModel
    links: Sequence[LinkDefinition]
    custom_models: Sequence[CustomModel]
    decoders: Sequence[PacketDecoder] = ()


class DetectorContext(NamedTuple):
    geometry: StftGeometry
    models: RfModels
    counts: Counter[str]  # the source's health counts


class Coverage(NamedTuple):
    """A band in which a detector can report `label`."""

    label: str
    band: tuple[float, float]  # in Hz; of zero width for a single channel
    min_sample_rate: float
    is_hopping: bool = False  # so that any part of the band is sufficient
    link_type: str = ""  # of the packets that carry the label, if a packet source can receive them too
    min_edge_distance_hz: float = 0.0  # from `band` to the edges of a receiver's passband


class EpochPlan(NamedTuple):
    """What a detector found in one epoch, and the work that it requests."""

    jobs: Sequence[Job] = ()
    analyses: Sequence[Callable[[], Any]] = ()  # like jobs, but their results go to `Detector.apply_analyses`
    detections: Sequence[Detection] = ()
    classify_indices: Sequence[int] | Array = ()  # bursts that should have priority for classification
    # For each burst, the progress of the detector's statistic towards its threshold, which is at 1.
    burst_scores: Array | None = None
    needs_dwell: bool = False  # asks a sweep for more time at this tuning


class ClassifiedBursts(NamedTuple):
    """The bursts of one epoch that were classified. Every array has one element for each of them."""

    indices: Array  # into the epoch's bursts
    measurements: Records  # BURST_MEASUREMENT_DTYPE
    class_indices: Mapping[FamilyModel, Array]  # by the family model, and by each model in `Detector.extra_models`
    end_s: float


class EpochReview(NamedTuple):
    """What a detector concludes from the results of the other detectors."""

    detections: Sequence[Detection] = ()
    emitters: Sequence[EmitterMeasurement] = ()
    candidates: Sequence[LinkCandidate] = ()  # for fusion


_EMPTY_REVIEW = EpochReview()


class Detector(ABC):
    """The state of one detector for one source. Its methods run on that source's thread, in sample order."""

    extra_models: Sequence[FamilyModel] = ()  # run on the features of each classified burst

    @abstractmethod
    def plan_epoch(self, epoch: IqEpoch) -> EpochPlan:
        """Do the inexpensive work for `epoch`, and return the expensive work as jobs."""

    def apply_analyses(self, results: Sequence[Any], end_s: float) -> Sequence[Detection | Packet]:
        """Receive the results of the last planned epoch's analyses, in order, if it had any."""
        return ()

    def apply_classifications(self, bursts: ClassifiedBursts) -> Sequence[Detection]:
        """Receive the classes of the last planned epoch's bursts, if any were classified."""
        return ()

    def review_epoch(self, bursts: BurstTable, detections: Sequence[Detection], end_s: float) -> EpochReview:
        """Receive the last planned epoch's bursts with their families, and the detections of every detector."""
        return _EMPTY_REVIEW

    def flush_detections(self, end_s: float) -> Sequence[Detection]:
        """Return the detections that are still pending when the samples end."""
        return ()


@dataclass(frozen=True)
class DetectorSpec:
    """A detector's declarations. Labels, coverage, sweep dwell times and warm-up are computed from them."""

    create_detector: Callable[[DetectorContext], Detector]
    list_coverage: Callable[[RfModels], Iterable[Coverage]]
    # Runs every kernel and FFT size that noise does not reach, for each sample dtype that the source may have.
    warm_up_kernels: Callable[[DetectorContext, Sequence[np.dtype]], None] | None = None
    dwell_requirements: Sequence[DwellRequirement] = ()
    count_descriptions: Mapping[str, str] = field(default_factory=dict)  # of its keys in the health counts
