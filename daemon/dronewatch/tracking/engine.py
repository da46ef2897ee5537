"""Conversion of every source's results to alerts."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from dronewatch.messages import Alert
from dronewatch.results import AcceptedDetection, Detection, EpochResult, SourceContext
from dronewatch.tracking.ignore import IgnoreList, Rule
from dronewatch.tracking.observation import Observation
from dronewatch.tracking.permanent_emitters import PermanentEmitters
from dronewatch.tracking.stage import Stage, StageOutput
from dronewatch.tracking.tracker import AlertTracker


class RejectedDetection(NamedTuple):
    """A detection that raises no alert, because of a rule, a permanent emitter or another alert that covers it."""

    detection: Detection
    cause: Literal["ignored", "permanent", "duplicate"]
    rule_name: str | None = None


class EngineOutput(NamedTuple):
    alerts: list[Alert]
    accepted_detections: list[AcceptedDetection]
    stage_outputs: list[StageOutput]
    rejected_detections: list[RejectedDetection]


class AlertEngine:
    """Runs the stages, applies the rules, and passes the remaining detections to the tracker. One thread owns it.

    Without `permanent_emitters`, nothing is learned.
    """

    def __init__(
        self,
        tracker: AlertTracker,
        stages: Sequence[Stage] = (),
        rules: Sequence[Rule] = (),
        permanent_emitters: PermanentEmitters | None = None,
    ) -> None:
        self.stages = stages
        self.ignore_list = IgnoreList(rules, tracker)
        self._tracker = tracker
        self._permanent_emitters = permanent_emitters

    def process_result(self, result: EpochResult, context: SourceContext) -> EngineOutput:
        rejected: list[RejectedDetection] = []
        self._learn_emitters(result, context)
        # The rules are applied first, so that the stages can exclude the emitters that this result suppresses.
        detections = self._apply_rules(result.detections, context, rejected)
        stage_outputs = []
        for stage in self.stages:
            ignored = self.ignore_list.get_recent_detections(context.clock_offset_s + result.end_s)
            stage_output = stage.process_result(result, context, ignored)
            stage_outputs.append(stage_output)
            detections += self._apply_rules(stage_output.detections, context, rejected)
        alerts = []
        accepted_detections = []
        for detection in detections:
            update = self._tracker.add_detection(detection, context)
            alerts += update.alerts
            if update.alert_id is None:
                rejected.append(RejectedDetection(detection, "duplicate"))
            else:
                accepted_detections.append(AcceptedDetection(detection, update.alert_id))
        if result.emitters:
            self._tracker.end_labelled_emitters(result.emitters, context.clock_offset_s + result.end_s)
        return EngineOutput(alerts, accepted_detections, stage_outputs, rejected)

    def _learn_emitters(self, result: EpochResult, context: SourceContext) -> None:
        if self._permanent_emitters and result.bursts is not None:  # other results cannot show an emitter
            self._permanent_emitters.advance_time(context.clock_offset_s + result.end_s)
            for detection in result.detections:
                self._permanent_emitters.add_detection(detection, context.name)

    def _apply_rules(
        self, detections: Iterable[Detection], context: SourceContext, rejected: list[RejectedDetection]
    ) -> list[Detection]:
        """Append the detections that are ignored or permanent to `rejected`, and return the others."""
        remaining = []
        has_rules = self.ignore_list.has_rules
        for detection in detections:
            if has_rules and (rule_name := self.ignore_list.suppress_detection(detection, context)):
                rejected.append(RejectedDetection(detection, "ignored", rule_name))
            elif detection.emitter and self._is_permanent(observation := Observation(detection, context)):
                rejected.append(RejectedDetection(detection, "permanent"))
                self._tracker.counts["unknown_links_from_permanent_emitters"] += 1
                self._tracker.end_unknown_links(self._is_permanent, observation.time_s)
            else:
                remaining.append(detection)
        return remaining

    def _is_permanent(self, observation: Observation) -> bool:
        emitters = self._permanent_emitters
        return emitters is not None and emitters.is_permanent(observation.detection, observation.context.name)
