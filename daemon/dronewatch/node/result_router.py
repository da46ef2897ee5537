"""The path of a result through the AlertEngine, the outputs and the feedback to its source."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dronewatch.config.ignore import IgnoreRule
from dronewatch.messages import Alert, Detail, Frame, Origin, Sensor
from dronewatch.node.processors import ProcessorSettings, create_stages
from dronewatch.outputs.emitter_inventory import DetectionOutcome, EmitterInventory
from dronewatch.results import EpochResult, SourceContext
from dronewatch.sources.base import PacketSource, Source
from dronewatch.sources.sweep import apply_feedback, get_hold_time_s
from dronewatch.tracking.engine import AlertEngine, EngineOutput
from dronewatch.tracking.ignore import Rule
from dronewatch.tracking.permanent_emitters import PermanentEmitters
from dronewatch.tracking.tracker import AlertTracker

if TYPE_CHECKING:
    from dronewatch.outputs.dispatcher import OutputDispatcher

# In a detection curve, an RF epoch with an accepted detection scores at least 1, and any other at most this.
_MAX_UNDETECTED_SCORE = 0.999


class SourceResult(NamedTuple):
    """The arguments of `ResultRouter.route_result`, for passing through a queue."""

    source: Source | PacketSource
    context: SourceContext
    result: EpochResult


def create_source_context(
    source: Source | PacketSource, origin: Origin, *, name: str | None = None, clock_offset_s: float = 0.0
) -> SourceContext:
    """Return the context of an open source. `name` replaces the source's own name."""
    return SourceContext(source.name if name is None else name, origin, clock_offset_s, get_hold_time_s(source))


class ResultRouter:
    """The daemon, replay and the evaluation tools pass every result through this. One thread owns it.

    `on_score` receives the end time of each epoch, and a score that ranks the epoch for a detection curve.
    """

    def __init__(
        self,
        tracker: AlertTracker,
        settings: ProcessorSettings,
        *,
        ignore_rules: Sequence[IgnoreRule] = (),
        permanent_emitters: PermanentEmitters | None = None,
        outputs: "OutputDispatcher | None" = None,
        with_details: bool = False,
        on_score: Callable[[float, float], None] | None = None,
    ) -> None:
        rules: list[Rule] = [*ignore_rules, *settings.models.suppression_rules]
        self.engine = AlertEngine(tracker, create_stages(settings), rules, permanent_emitters)
        self.emitter_inventory = EmitterInventory()
        if outputs:
            outputs.set_emitter_inventory(self.emitter_inventory)
        self._settings = settings
        self._outputs = outputs
        self._with_details = with_details
        self._on_score = on_score

    def apply_settings(self, settings: ProcessorSettings, ignore_rules: Sequence[IgnoreRule], now_s: float) -> None:
        """Replace the stages and the rules. The stages keep their state if `settings` is unchanged."""
        if settings != self._settings:
            self._settings = settings
            self.engine.stages = create_stages(settings)
        self.engine.ignore_list.set_rules([*ignore_rules, *settings.models.suppression_rules], now_s)

    def route_result(
        self, source: Source | PacketSource, context: SourceContext, result: EpochResult
    ) -> Iterator[Alert | Detail]:
        """Yield the messages of `result`, and then pass it to the outputs and to `source`.

        The caller publishes each message, so an alert is never delayed by the copying of its evidence.
        """
        if isinstance(source, PacketSource):
            return self._route_packet_result(context, result)
        return self._route_sample_result(source, context, result)

    def _route_packet_result(self, context: SourceContext, result: EpochResult) -> Iterator[Alert | Detail]:
        """Packets have no emitters and give their source no feedback, and most results have no detection."""
        accepted_detections = []
        if result.detections:
            output = self.engine.process_result(result, context)
            accepted_detections = output.accepted_detections
            if self._with_details:  # a replay's result spans up to a second, so its messages are ordered by time
                frames: Iterator[Alert | Frame] = _create_frame_messages(result, context.name)
                yield from heapq.merge(frames, output.alerts, key=_get_rounded_offset_s)
            else:
                yield from output.alerts
        if self._on_score:
            self._on_score(result.end_s, float(bool(accepted_detections)))
        if self._outputs:
            self._outputs.add_result(result, context, accepted_detections)

    def _route_sample_result(
        self, source: Source, context: SourceContext, result: EpochResult
    ) -> Iterator[Alert | Detail]:
        if self._with_details:
            yield from result.create_details(context.name)
            yield from _create_frame_messages(result, context.name)
        output = self.engine.process_result(result, context)
        if self._with_details:
            for stage_output in output.stage_outputs:
                if stage_output.create_details:
                    yield from stage_output.create_details()
        if self._on_score:
            self._on_score(result.end_s, _compute_curve_score(result, source.sensor, output))
        yield from output.alerts
        self.emitter_inventory.add_result(result, context, _list_outcomes(output))
        if self._outputs:
            self._outputs.add_result(result, context, output.accepted_detections)
        apply_feedback(source, result, [accepted.detection for accepted in output.accepted_detections])


def _list_outcomes(output: EngineOutput) -> list[DetectionOutcome]:
    outcomes = [
        DetectionOutcome(detection, "alerting", f"alerts as {detection.label}")
        for detection, _ in output.accepted_detections
    ]
    for detection, cause, rule_name in output.rejected_detections:
        if cause == "ignored":
            outcomes.append(DetectionOutcome(detection, "ignored", f"ignored by {rule_name}"))
        elif cause == "permanent":
            outcomes.append(DetectionOutcome(detection, "permanent", "always present at this site"))
        else:
            outcomes.append(DetectionOutcome(detection, "alerting", "alerts under the label of another detection"))
    return outcomes


def _create_frame_messages(result: EpochResult, source_name: str) -> Iterator[Frame]:
    for detection in result.detections:
        if detection.frame:
            signal = detection.signal
            start_s = detection.spans[0].start_s if detection.spans else detection.offset_s
            yield Frame(
                source=source_name,
                offset_s=round(start_s, 7),
                center_hz=signal.center_hz if signal else result.center_hz,
                snr_db=signal.snr_db if signal else None,
                kind=detection.frame.kind,
                identity=detection.frame.identity,
                block_hex=detection.frame.payload.hex(),
                protocol=detection.frame.protocol,
                transport=detection.frame.transport,
                address=detection.frame.address,
            )


def _get_rounded_offset_s(message: Alert | Frame) -> float:
    """Return the offset at an alert's precision, at which a frame and its alert are simultaneous."""
    return round(message.offset_s, 6)


def _compute_curve_score(result: EpochResult, sensor: Sensor, output: EngineOutput) -> float:
    """Return a score on which, within one kind of source, the epochs that alert outrank those that do not."""
    for stage_output in output.stage_outputs:
        if stage_output.score is not None:
            return stage_output.score
    if sensor == "acoustic":
        return result.score
    return 1 + result.score if output.accepted_detections else min(result.score, _MAX_UNDETECTED_SCORE)
