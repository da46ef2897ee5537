"""The interface of a processor, and the choice of processors and stages for a set of models.

Each is imported when it is chosen, so that a node loads only the signal processing that its sources need.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import TYPE_CHECKING, NamedTuple, Protocol

from dronewatch.node.executors import InlineExecutor
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.results import EpochResult
from dronewatch.sources.base import SampleBlock, Source, SourceKind
from dronewatch.tracking.stage import Stage

if TYPE_CHECKING:
    from dronewatch.rf.epoch import IqEpoch

EpochCallback = Callable[["IqEpoch"], None]


class Processor(Protocol):
    """Converts one source's samples to results, on one thread."""

    epoch_samples: int
    counts: Counter[str]  # its keys in the source's health counts

    def process_block(self, block: SampleBlock, *, is_overloaded: bool = False) -> Iterator[EpochResult]:
        """Process `epoch_samples` samples, or fewer at the end of a segment. If `is_overloaded`, shed optional work."""
        ...

    def flush_results(self, *, is_final: bool) -> Iterator[EpochResult]:
        """Yield the results that need no further samples. `is_final` means that the samples have ended."""
        ...


class ProcessorSettings(NamedTuple):
    """What the processors and stages of one node or one replay share."""

    models: ModelRegistry
    executor: Executor = InlineExecutor()
    is_fused: bool = False  # see `has_fusion_sensors`


def has_fusion_sensors(kinds: Iterable[SourceKind]) -> bool:
    """Return whether sources of these kinds are fused. Packets have no bursts for the fusion network."""
    return {"rf", "acoustic"} <= set(kinds)


def create_processor(source: Source, settings: ProcessorSettings, on_epoch: EpochCallback | None = None) -> Processor:
    """Return the processor for `source`. `on_epoch` is called only if its samples are segmented into bursts."""
    models = settings.models
    if models.raw_slice_model and not models.uses_detectors(source.sensor):
        from dronewatch.node.raw_slice_processor import RawSliceProcessor

        return RawSliceProcessor(source, models.raw_slice_model)
    if source.sensor == "acoustic":
        from dronewatch.acoustic.processor import AudioProcessor

        return AudioProcessor(source, models.audio_model, models.custom_models)
    from dronewatch.rf.processor import IqProcessor

    return IqProcessor(
        source, models.rf_models, settings.executor, with_fusion_features=settings.is_fused, on_epoch=on_epoch
    )


def create_stages(settings: ProcessorSettings) -> list[Stage]:
    """Return the stages that consume the `fusion_input` of the processors with the same `settings`."""
    models = settings.models
    stages: list[Stage] = []
    if models.raw_slice_model:
        from dronewatch.tracking.raw_slice_classifier import RawSliceClassifier

        stages.append(RawSliceClassifier(models.raw_slice_model))
    if settings.is_fused:
        from dronewatch.tracking.fusion import FusionDetector

        stages.append(FusionDetector(models.audio_model, models.custom_models))
    return stages
