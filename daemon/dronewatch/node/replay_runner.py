"""Replay of sources that start together, on the caller's thread and in source time."""

import heapq
import socket
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from dronewatch.config.ignore import IgnoreRule
from dronewatch.errors import ConfigError, DronewatchError, RecordingError
from dronewatch.messages import Alert, Detail, Ignored, Origin
from dronewatch.node.executors import InlineExecutor
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.pipeline import BasePipeline, create_epoch_callback, create_pipeline
from dronewatch.node.processors import ProcessorSettings, has_fusion_sensors
from dronewatch.node.result_router import ResultRouter, SourceResult, create_source_context
from dronewatch.results import EpochResult, SpectrogramBlock
from dronewatch.sources.base import PacketSource, Source
from dronewatch.tracking.tracker import AlertTracker

if TYPE_CHECKING:
    from dronewatch.outputs.dispatcher import OutputDispatcher

# The warning for each health count that indicates an unusable part of a recording.
_WARNING_TEMPLATES = {
    "invalid_samples": "{:,} samples were NaN, infinite or out of range, and were read as zero",
    "invalid_packets": "{:,} audio packets could not be decoded, and were skipped",
    "cut_off_samples": "the last sample is cut off",
    "samples_missing_at_end": "the file ends {:,} samples before the length in the header, so it is cut off",
    "samples_lost_by_recorder": "{:,} samples were lost by the recorder",
    "stretches_shorter_than_a_window": "the audio is shorter than the one second that classification requires",
    "cut_off_frames": "the file is cut off, so its last frame is incomplete",
    "frames_with_bad_checksum": "frames dropped for a bad checksum: {:,}",
    "invalid_frames": "frames dropped for a truncated or inconsistent header: {:,}",
    "frames_cut_by_snap_length": "frames shortened by the capture's snap length: {:,}",
    "frames_of_unsupported_link_types": "frames skipped for an unsupported link type: {:,}",
    "timestamp_jumps": "jumps in the timestamps, across which the time continues: {:,}",
}


class ReplayRun:
    """One replay and its summary, which is current at any time. Iterate over it once to get the messages.

    Every alert ends when the sources do, and also on an error or Ctrl-C.
    """

    def __init__(
        self,
        pipelines: Sequence[BasePipeline],
        origin: Origin,
        models: ModelRegistry,
        tracker: AlertTracker,
        router: ResultRouter,
    ) -> None:
        self._pipelines = pipelines
        self._origin = origin
        self._tracker = tracker
        self._router = router
        sample_sources = [pipeline.source for pipeline in pipelines if not isinstance(pipeline.source, PacketSource)]
        sensors = {source.sensor for source in sample_sources if models.uses_detectors(source.sensor)}
        self.has_packets = len(sample_sources) < len(pipelines)
        self.emitter_inventory = router.emitter_inventory
        self.end_s = 0.0  # of the latest result
        # The number of bursts of each family, or None if no source is segmented into bursts.
        self.family_counts: Counter[str] | None = Counter() if "rf" in sensors else None
        # None if the audio model scores no source.
        self.max_drone_score: float | None = 0.0 if "acoustic" in sensors else None

    def __iter__(self) -> Generator[Alert | Detail]:
        streams = [self._read_results(pipeline) for pipeline in self._pipelines]
        try:
            for item in heapq.merge(*streams, key=lambda item: item.result.end_s):
                self._update_summary(item.result)
                yield from self._router.route_result(item.source, item.context, item.result)
                yield from self._tracker.advance_time(self.end_s)
                self._router.engine.ignore_list.collect_alerts(self.end_s)  # a replay does not store them
        except (DronewatchError, KeyboardInterrupt):
            yield from self._tracker.end_all_alerts(self.end_s)
            raise
        finally:
            for pipeline in self._pipelines:
                pipeline.stop()
        yield from self._tracker.end_all_alerts(self.end_s)

    @property
    def counts(self) -> Counter[str]:
        """The sum of the sources' health counts."""
        return sum((pipeline.counts for pipeline in self._pipelines), Counter())

    def list_applied_rules(self) -> list[Ignored]:
        """Return the rules that have suppressed a detection."""
        rule_counts = self._router.engine.ignore_list.get_rule_counts(self.end_s)
        return [rule_count for rule_count in rule_counts if rule_count.findings]

    def list_warnings(self) -> list[str]:
        """Return a description of each part of the sources that could not be used."""
        return [
            f"{pipeline.source.name}: {warning}"
            for pipeline in self._pipelines
            for warning in self._generate_warnings(pipeline.counts)
        ]

    def _read_results(self, pipeline: BasePipeline) -> Iterator[SourceResult]:
        context = create_source_context(pipeline.source, self._origin)
        for result in pipeline.read_results():
            yield SourceResult(pipeline.source, context, result)

    def _update_summary(self, result: EpochResult) -> None:
        self.end_s = result.end_s
        if result.bursts and self.family_counts is not None:
            family_indices = result.bursts.measurements["family"].tolist()
            self.family_counts.update(map(result.bursts.family_names.__getitem__, family_indices))
        if result.audio_spectrum and self.max_drone_score is not None:
            self.max_drone_score = max(self.max_drone_score, result.audio_spectrum.drone_score)

    def _generate_warnings(self, counts: Counter[str]) -> Iterator[str]:
        for key, template in _WARNING_TEMPLATES.items():
            if counts[key]:
                yield template.format(counts[key])
        if counts["silent_epochs"] == counts["epochs"] > 0:
            yield "the recording holds no signal, not even noise"


class ReplayRunner:
    """Creates independent runs, to be replayed in turn, that share the models, the workers and one `seq`."""

    def __init__(
        self,
        models: ModelRegistry | None = None,
        *,
        worker_count: int = 1,
        block_size: int | None = None,
        known_serials: Iterable[str] = (),
        ignore_rules: Sequence[IgnoreRule] = (),
        node_name: str | None = None,
    ) -> None:
        self.models = models or ModelRegistry()
        self._executor = ThreadPoolExecutor(worker_count, "worker") if worker_count > 1 else InlineExecutor()
        self._tracker = AlertTracker(node_name or socket.gethostname(), known_serials)
        self._ignore_rules = ignore_rules
        self._block_size = block_size

    def create_run(
        self,
        *sources: Source | PacketSource,
        origin: Origin,
        with_details: bool = False,
        is_realtime: bool = False,
        on_spectrogram: Callable[[SpectrogramBlock], None] | None = None,
        on_score: Callable[[float, float], None] | None = None,
        outputs: "OutputDispatcher | None" = None,
    ) -> ReplayRun:
        """Return the run of sources that start together, or raise RecordingError if the models cannot process them.

        `outputs` receives the samples and the results. The caller sends the messages to it.
        """
        sensors = {source.sensor for source in sources if not isinstance(source, PacketSource)}
        try:
            if sensors:
                self.models.validate_sensors(sensors)
        except ConfigError as error:
            raise RecordingError(f"{sources[0].name}: {error}") from None
        settings = ProcessorSettings(self.models, self._executor, has_fusion_sensors(sensors))
        pipelines = []
        for source in sources:
            on_block = None
            on_spectrograms = [on_spectrogram] if on_spectrogram else []
            if outputs:
                callbacks = outputs.attach_source(source.name, source)
                on_block = callbacks.on_block
                on_spectrograms.append(callbacks.on_spectrogram)
            pipeline = create_pipeline(
                source,
                settings,
                is_paced=is_realtime,
                reads_inline=not is_realtime,
                block_size=self._block_size,
                on_block=on_block,
                on_epoch=create_epoch_callback(*on_spectrograms),
            )
            pipelines.append(pipeline)
        router = ResultRouter(
            self._tracker,
            settings,
            ignore_rules=self._ignore_rules,
            outputs=outputs,
            with_details=with_details,
            on_score=on_score,
        )
        return ReplayRun(pipelines, origin, self.models, self._tracker, router)
