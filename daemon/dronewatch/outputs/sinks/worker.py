"""One sink: its filter, and the thread that delivers its backlog."""

import threading
import time
from contextlib import suppress
from functools import partial

import structlog

from dronewatch.backoff import ExponentialBackoff
from dronewatch.errors import PermanentDeliveryError, format_os_error
from dronewatch.messages import Alert, Health, OutputHealth
from dronewatch.outputs.sinks.backlog import Backlog, Entry
from dronewatch.outputs.sinks.base import NodeState, NotAcceptedError, Transport
from dronewatch.outputs.sinks.destination import Destination
from dronewatch.outputs.sinks.outbox import Outbox

_MIN_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 5.0
_IDLE_INTERVAL_S = 0.5
# After this many failures of one message a later one is tried, which distinguishes a bad message from a server fault.
_ATTEMPTS_BEFORE_OVERTAKING = 3
# A message is bad once the server has accepted this many others in between; fewer can be a server's random errors.
_MAX_OVERTAKE_COUNT = 3
_MAX_ATTEMPT_COUNT = 10  # about 30 s
_MAX_END_ATTEMPT_COUNT = 720  # about an hour, because a lost `end` leaves an alarm on
# With `limits_repeats`, an alert is renewed after this fraction of its lifetime, which leaves time for retries.
_RENEWAL_FRACTION = 1 / 3
_SIGNIFICANT_FIELDS = {"label", "kind", "level", "known", "related", "sensors"}
# The significant fields of an identity, with their decimals: a change of about a metre counts.
_POSITION_DECIMALS = {"latitude": 5, "longitude": 5, "operator_latitude": 5, "operator_longitude": 5, "height_m": 0}

log = structlog.get_logger()


class SinkWorker:
    """No public method but `join` waits for I/O. The backlog's condition guards the state that threads share."""

    def __init__(self, destination: Destination, backlog: Backlog, outbox: Outbox) -> None:
        self.backlog = backlog
        self._destination = destination
        self._outbox = outbox
        self._condition = backlog.condition
        self._error: str | None = None
        self._pending_health: Health | None = None
        self._health_queued_s = 0.0
        self._is_degraded = False
        self._stop_deadline_s: float | None = None
        self._stops_on_failure = False
        self._thread: threading.Thread | None = None
        # Only the thread uses these.
        self._transport: Transport | None = None
        self._transport_key: object = None
        self._is_connection_failing = False
        self._head: Entry | None = None
        self._overtake_count = 0
        self._backoff = ExponentialBackoff(_MIN_BACKOFF_S, _MAX_BACKOFF_S)

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def apply_destination(self, destination: Destination, name: str) -> None:
        """Start the sink, change its settings, or cancel `stop`."""
        with self._condition:
            if destination.addressed_node_name != self._destination.addressed_node_name:
                self.backlog.end_open_alerts()  # the next update opens each on the new topic
            self._destination = destination
            self._stop_deadline_s = None
            self.backlog.set_identity(destination.identity, name)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name=name, daemon=True)
                self._thread.start()

    def send_message(self, message: Alert | Health) -> None:
        """An alert is `new` here when it starts to pass the filter, and ends when it stops."""
        with self._condition:
            if isinstance(message, Health):
                self._queue_health(message)
            elif message.state != "end" and self._destination.config.matches_alert(message):
                self._queue_open_alert(message)
            else:
                self.backlog.end_alert(message)

    def get_health(self) -> OutputHealth:
        backlog = self.backlog
        with self._condition:
            return OutputHealth(
                output=backlog.name, error=self._error, queued=len(backlog.entries), counts=+backlog.counts
            )

    def stop(self, deadline_s: float, *, stops_on_failure: bool) -> None:
        """End the open alerts, and stop when the backlog is empty or at the monotonic time `deadline_s`."""
        with self._condition:
            self.backlog.end_open_alerts()
            self._stop_deadline_s = deadline_s
            self._stops_on_failure = stops_on_failure
            self._condition.notify_all()

    def join(self, deadline_s: float) -> None:
        if thread := self._thread:
            thread.join(max(0.0, deadline_s - time.monotonic()))

    def _queue_health(self, health: Health) -> None:
        self.backlog.end_open_alerts(except_ids=frozenset(health.active_alerts))
        self._is_degraded = health.status != "ok"
        if self._destination.spec.receives_health:
            self.backlog.counts["health_dropped"] += self._pending_health is not None
            self._pending_health = health
            self._health_queued_s = time.monotonic()
            self._condition.notify_all()

    def _queue_open_alert(self, alert: Alert) -> None:
        open_alert = self.backlog.open_alerts.get(alert.id)
        previous = open_alert.last_queued if open_alert else None
        is_repeat = False
        is_queued = True
        if previous and _get_significant_values(previous) == _get_significant_values(alert):
            is_repeat = True
            if self._destination.spec.limits_repeats:
                # abs: the clock may have been set back. Renewals must not pile up at a slow server.
                is_due = abs(alert.time - previous.time) >= (previous.expires - previous.time) * _RENEWAL_FRACTION
                is_queued = is_due and not self.backlog.has_queued_alert(alert.id)
        self.backlog.record_alert(alert, is_repeat=is_repeat, is_queued=is_queued)

    def _get_node_state(self, node_name: str) -> NodeState:
        """Exclude alerts that were not renewed in time, and all alerts if the node is no longer named `node_name`."""
        with self._condition:
            alerts = [open_alert.latest for open_alert in self.backlog.open_alerts.values() if open_alert.is_live]
            return NodeState(alerts if node_name == self._destination.node.name else [], self._is_degraded)

    def _run(self) -> None:
        self._outbox.wait_until_restored()
        while True:
            self._deliver_until_stopped()
            self._close_transport()
            with self._condition:
                if self._stop_deadline_s is not None:  # otherwise apply_destination has cancelled the stop
                    self._thread = None
                    break
        if not self.backlog.is_configured and self.backlog.entries:
            log.warning("removed output left undelivered", output=self.backlog.name, messages=len(self.backlog.entries))

    def _deliver_until_stopped(self) -> None:
        while True:
            if dropped_count := self.backlog.drop_expired_entries():
                log.warning("backlog expired", output=self.backlog.name, messages=dropped_count)
            with self._condition:
                revision = self.backlog.revision
                deadline_s = self._stop_deadline_s
                is_empty = not self.backlog.entries and not self._pending_health
            if deadline_s is not None and (is_empty or time.monotonic() >= deadline_s):
                return
            failure = self._maintain_transport() or (None if is_empty else self._deliver_next_message())
            if failure is None:
                self._backoff.reset()
                if is_empty:
                    self._wait_for_message(revision)
            elif not self._wait_for_retry(failure):
                return

    def _wait_for_message(self, revision: int) -> None:
        with self._condition:
            self._condition.wait_for(
                lambda: self.backlog.revision != revision or self._pending_health or self._stop_deadline_s is not None,
                _IDLE_INTERVAL_S,
            )

    def _wait_for_retry(self, failure: Exception) -> bool:
        """Wait for the backoff or `Retry-After`, and return whether to try again."""
        retry_after_s = failure.retry_after_s if isinstance(failure, NotAcceptedError) else 0.0
        retry_s = time.monotonic() + max(self._backoff.get_next_delay_s(), retry_after_s)
        with self._condition:
            if self._stops_on_failure:
                return False
            open_ids = set(self.backlog.open_alerts)
            while (
                remaining_s := retry_s - time.monotonic()
            ) > 0 and self._destination.transport_key == self._transport_key:
                if self._stop_deadline_s is not None and (self._stops_on_failure or retry_s > self._stop_deadline_s):
                    return self._stops_on_failure and not retry_after_s
                # A new alert does not wait for the backoff of a message that may be the only one to fail.
                if not (isinstance(failure, OSError) or retry_after_s) and self.backlog.open_alerts.keys() - open_ids:
                    break
                self._condition.wait(remaining_s)
        return True

    def _maintain_transport(self) -> Exception | None:
        destination = self._destination
        try:
            if self._transport is None or destination.transport_key != self._transport_key:
                self._close_transport()
                self._transport_key = destination.transport_key
                self._is_connection_failing = True
                get_node_state = partial(self._get_node_state, destination.node.name)
                self._transport = destination.create_transport(self.backlog.name, get_node_state)
            self._transport.maintain_connection()
        except Exception as error:  # no failure may end this thread
            self._is_connection_failing = True
            self._report_failure(error)
            return OSError(format_os_error(error))
        if self._is_connection_failing:
            self._is_connection_failing = False
            self._set_error(None)
        return None

    def _close_transport(self) -> None:
        transport, self._transport = self._transport, None
        if transport:
            with suppress(Exception):  # the connection is being abandoned in any case
                transport.close()

    def _deliver_next_message(self) -> Exception | None:
        """Attempt the oldest message, if any. Return the failure if the next attempt must wait."""
        with self._condition:
            if self._destination.transport_key != self._transport_key:
                return None  # the settings changed while the transport was connecting
            head = next(iter(self.backlog.entries), None)
            health = self._pending_health
            if health and (head is None or self._health_queued_s <= head.queued_s):
                self._pending_health = None
            else:
                health = None
        if health:
            failure = self._attempt_message(health)  # never retried: the next one replaces it
            with self._condition:
                self.backlog.counts["health_dropped" if failure else "delivered"] += 1
            return None
        return self._deliver_head(head) if head else None

    def _deliver_head(self, head: Entry) -> Exception | None:
        if head is not self._head:
            self._head = head
            self._overtake_count = 0
        failure = self._attempt_entry(head)
        if failure is None or isinstance(failure, OSError):
            return failure
        if self._has_used_all_attempts(head, failure):
            self._drop_entry(head, failure)
            return failure if isinstance(failure, NotAcceptedError) and failure.retry_after_s else None
        if isinstance(failure, NotAcceptedError) and failure.retry_after_s:
            return failure
        # It follows the head's failure at once, so a server that recovers almost always gets the head first.
        overtaker = self._find_overtaker(head) if head.attempt_count >= _ATTEMPTS_BEFORE_OVERTAKING else None
        if overtaker is None:
            return failure
        if overtaker_failure := self._attempt_entry(overtaker):
            return overtaker_failure
        self._overtake_count += 1
        if overtaker.alert.id == head.alert.id or self._overtake_count >= _MAX_OVERTAKE_COUNT:
            self._drop_entry(head, failure)
        return None

    def _has_used_all_attempts(self, entry: Entry, failure: Exception) -> bool:
        if isinstance(failure, NotAcceptedError) and not failure.is_processed:
            return False
        if self.backlog.is_required_end(entry):
            return entry.attempt_count >= _MAX_END_ATTEMPT_COUNT
        return not isinstance(failure, NotAcceptedError) or entry.attempt_count >= _MAX_ATTEMPT_COUNT

    def _find_overtaker(self, head: Entry) -> Entry | None:
        """Return the least attempted of each alert's next message. Nothing overtakes its own alert's `new`."""
        next_entries: dict[str, Entry] = {}
        with self._condition:
            for entry in self.backlog.entries:
                if entry is not head and (entry.alert.id != head.alert.id or head.alert.state != "new"):
                    next_entries.setdefault(entry.alert.id, entry)
        return min(next_entries.values(), key=lambda entry: entry.attempt_count, default=None)

    def _attempt_entry(self, entry: Entry) -> Exception | None:
        alert = self.backlog.begin_attempt(entry)
        if alert.state == "new":
            self._outbox.wait_until_stored(entry)  # so that a crash after delivery still leads to an `end`
        failure = self._attempt_message(alert)
        entry.attempt_count += not isinstance(failure, OSError)
        self.backlog.end_attempt(entry, is_delivered=failure is None)
        return failure

    def _attempt_message(self, message: Alert | Health) -> Exception | None:
        assert self._transport
        try:
            self._transport.send_message(message)
        except Exception as error:  # also a bug, which must not stop the messages after this one
            self._report_failure(error)
            return error
        self._set_error(None)
        return None

    def _drop_entry(self, entry: Entry, failure: Exception) -> None:
        self.backlog.drop_entry(entry)
        alert = entry.alert
        error_text = format_os_error(failure)
        log.warning("message lost", output=self.backlog.name, id=alert.id, state=alert.state, error=error_text)

    def _report_failure(self, error: Exception) -> None:
        with self._condition:
            self.backlog.counts["failures"] += not isinstance(error, PermanentDeliveryError)
        self._set_error(format_os_error(error))

    def _set_error(self, error_text: str | None) -> None:
        previous_text, self._error = self._error, error_text
        if error_text and error_text != previous_text:
            log.warning("output failing", output=self.backlog.name, error=error_text)
        elif previous_text and not error_text:
            log.info("output working", output=self.backlog.name)


def _get_significant_values(alert: Alert) -> object:
    """Return the values whose change makes an update more than a repeat."""
    values = [value for name, value in alert if name in _SIGNIFICANT_FIELDS]
    if identity := alert.identity:
        values += [identity.serial, identity.operator_id, identity.status, identity.airborne]
        for name, decimals in _POSITION_DECIMALS.items():
            value = getattr(identity, name)
            values.append(None if value is None else round(value, decimals))
    return values
