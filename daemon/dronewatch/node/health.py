"""Assembly of the `health` message."""

import math
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime

import structlog

from dronewatch.config.outputs import NodeConfig
from dronewatch.messages import Health, Ignored, OutputHealth, SourceHealth
from dronewatch.node.permanent_emitter_store import PermanentEmitterStore
from dronewatch.outputs.dispatcher import OutputDispatcher
from dronewatch.results import DEFAULT_HOLD_TIME_S
from dronewatch.tracking.frame_association import REJECTED_FRAMES_KEY
from dronewatch.tracking.ignore import IgnoreList
from dronewatch.tracking.tracker import AlertTracker

_SERIAL_LIMIT_WARNING = "more serial numbers than the limit of alerts; some frames share one alert"

log = structlog.get_logger()


class HealthReporter:
    """Creates the node's health messages, and logs when a rule or the serial number limit starts to apply.

    `other_counts` are added to the tracker's counts. Another thread may update them.
    """

    def __init__(
        self,
        tracker: AlertTracker,
        ignore_list: IgnoreList,
        outputs: OutputDispatcher,
        emitter_store: PermanentEmitterStore | None,
        other_counts: Sequence[Counter[str]],
    ) -> None:
        self.reload_error: str | None = None  # why the latest reload failed
        self._tracker = tracker
        self._ignore_list = ignore_list
        self._outputs = outputs
        self._emitter_store = emitter_store
        self._other_counts = other_counts
        self._active_rule_names: set[str] = set()
        self._rejected_frame_count = 0
        self._last_rejection_s = -math.inf

    def create_message(
        self,
        node: NodeConfig,
        sources: list[SourceHealth],
        *,
        source_warnings: Sequence[str],
        queued_result_count: int,
        now_s: float,
    ) -> Health:
        outputs = self._outputs.get_health()
        rule_counts = self._ignore_list.get_rule_counts(now_s)
        self._log_activated_rules(rule_counts)
        self._record_rejected_frames(now_s)
        is_over_serial_limit = self._is_over_serial_limit(now_s)
        warnings = [_SERIAL_LIMIT_WARNING] if is_over_serial_limit else []
        warnings += [*source_warnings, *self._outputs.get_warnings()]
        if self._emitter_store:
            outputs.append(self._emitter_store.get_health())
            warnings += self._emitter_store.warnings
        if self.reload_error:
            warnings.append(f"the configuration was not reloaded: {self.reload_error}")
        return Health(
            node=node.name,
            boot_id=self._tracker.boot_id,
            seq=self._tracker.allocate_seq(),
            time=datetime.now(UTC),
            status="degraded" if _list_faults(sources, outputs) or is_over_serial_limit else "ok",
            latitude=node.latitude,
            longitude=node.longitude,
            sources=sources,
            outputs=outputs,
            queued_steps=queued_result_count,
            counts=sum((Counter(dict(counts)) for counts in self._other_counts), +self._tracker.counts),
            active_alerts=self._tracker.active_ids,
            ignored=rule_counts,
            warnings=warnings,
        )

    def _log_activated_rules(self, rule_counts: Sequence[Ignored]) -> None:
        active_rules = [rule_count for rule_count in rule_counts if rule_count.active]
        for rule_count in active_rules:
            if rule_count.rule not in self._active_rule_names:
                log.info("ignoring", rule=rule_count.rule, label=rule_count.last_label)
        self._active_rule_names = {rule_count.rule for rule_count in active_rules}

    def _record_rejected_frames(self, now_s: float) -> None:
        rejected_frame_count = self._tracker.counts[REJECTED_FRAMES_KEY]
        if rejected_frame_count > self._rejected_frame_count:
            if not self._is_over_serial_limit(now_s):
                log.warning(_SERIAL_LIMIT_WARNING)
            self._rejected_frame_count = rejected_frame_count
            self._last_rejection_s = now_s

    def _is_over_serial_limit(self, now_s: float) -> bool:
        """Return whether the tracker has rejected a serial number within the hold time."""
        return now_s - self._last_rejection_s < DEFAULT_HOLD_TIME_S


def format_service_status(health: Health) -> str:
    """Return the single line that `systemctl status` shows."""
    status = ", ".join([*_list_faults(health.sources, health.outputs), *health.warnings])
    return " ".join(status.split()) or "listening"


def _list_faults(sources: Sequence[SourceHealth], outputs: Sequence[OutputHealth]) -> list[str]:
    faults = [f"{source.source} {source.state}" for source in sources if source.state != "running"]
    return faults + [f"{output.output} failing" for output in outputs if output.error]
