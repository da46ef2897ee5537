"""The long-running node: one thread for each source, and the calling thread for alerts and health."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import structlog

from dronewatch.errors import ConfigError, DronewatchError
from dronewatch.messages import HEALTH_INTERVAL_S, Alert, Detail, SourceState
from dronewatch.node.control import ControlSocket
from dronewatch.node.executors import create_warmed_pool
from dronewatch.node.health import HealthReporter, format_service_status
from dronewatch.node.permanent_emitter_store import PermanentEmitterStore
from dronewatch.node.pipeline import BasePipeline, create_epoch_callback, create_pipeline
from dronewatch.node.processors import ProcessorSettings
from dronewatch.node.result_router import ResultRouter, SourceResult
from dronewatch.node.setup import NodeSetup
from dronewatch.node.supervisor import SourceSupervisor
from dronewatch.node.systemd import notify_systemd
from dronewatch.node.warm_up import trim_heap, warm_up_source
from dronewatch.outputs.capabilities import NodeCapabilities
from dronewatch.outputs.dispatcher import OutputDispatcher
from dronewatch.results import Detection, SourceContext
from dronewatch.sources.base import PacketSource, Source, SourceSpec
from dronewatch.tracking.permanent_emitters import PermanentEmitters
from dronewatch.tracking.tracker import AlertTracker

# A file's first alert can be immediate, so subscribers that start with the node get this long to connect.
_SUBSCRIBER_TIMEOUT_S = 2.0
_TICK_INTERVAL_S = 0.1
# A longer interval between ticks means that the whole process was suspended, which must not cause a timeout.
_MAX_COUNTED_TICK_S = 5 * _TICK_INTERVAL_S
_CLOSE_TIMEOUT_S = 0.5  # for all devices together
_SAVE_TIMEOUT_S = 0.5  # for the permanent emitters, at exit
_TEST_HOLD_TIME_S = 5.0
_TEST_DETECTION = Detection(
    label="test",
    kind="aircraft",
    sensors=(),
    confidence=1.0,
    reason="a test of the wiring; nothing was detected",
    offset_s=0.0,
)

log = structlog.get_logger()


class _PreparedSetup(NamedTuple):
    """A setup whose processors are warmed up. Its new supervisors have not been started."""

    setup: NodeSetup
    settings: ProcessorSettings
    supervisors: list[SourceSupervisor]
    capabilities: NodeCapabilities


class Daemon:
    """The constructor binds the outputs, and compiles everything that the sources need.

    A reload calls `load_setup` on its own thread. `log_counts` are added to the health counts.
    """

    def __init__(self, setup: NodeSetup, load_setup: Callable[[], NodeSetup], log_counts: Counter[str]) -> None:
        config = setup.config
        self._load_setup = load_setup
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # from other threads, for `run`
        self._is_stop_requested = False
        self._is_reload_requested = False
        self._is_reloading = False
        self._tracker = AlertTracker(config.node.name, config.node.known_aircraft)
        with ExitStack() as resources:
            capabilities = setup.models.get_needed_capabilities(config)
            self._outputs = resources.enter_context(OutputDispatcher(config, capabilities))
            self._control_socket = ControlSocket(config.zmq.bind)
            resources.callback(self._control_socket.close)
            self._current = self._prepare_setup(setup, None)
            # The outputs hold the lock on `state_dir`.
            store = PermanentEmitterStore(config.node.state_dir) if config.node.state_dir else None
            self._emitter_store = store
            self._permanent_emitters = (
                PermanentEmitters(store.state, store.save_state) if store else PermanentEmitters()
            )
            self._router = ResultRouter(
                self._tracker,
                self._current.settings,
                ignore_rules=config.ignore,
                permanent_emitters=self._permanent_emitters,
                outputs=self._outputs,
            )
            resources.pop_all()  # they are closed here only if the preparation fails
        other_counts = [log_counts, self._permanent_emitters.counts, self._router.emitter_inventory.counts]
        self._health = HealthReporter(
            self._tracker, self._router.engine.ignore_list, self._outputs, store, other_counts
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._control_socket.close()
        if self._emitter_store:
            self._emitter_store.save_state(self._permanent_emitters.copy_state())
            self._emitter_store.close(_SAVE_TIMEOUT_S)
        self._outputs.close()

    def stop(self) -> None:
        """Make `run` end its alerts and return. It is safe in a signal handler."""
        self._is_stop_requested = True

    def request_reload(self) -> None:
        """Make `run` reload the configuration. It is safe in a signal handler."""
        self._is_reload_requested = True

    def run(self) -> None:
        """Run until `stop` is called, even if every source has ended. Raise if a source's thread fails or blocks."""
        publisher = self._outputs.publisher
        if publisher and not any(spec.origin == "live" for spec in self._current.setup.source_specs):
            publisher.wait_for_subscriber(_SUBSCRIBER_TIMEOUT_S, is_cancelled=lambda: self._is_stop_requested)
        for supervisor in self._current.supervisors:
            supervisor.start()
        notify_systemd("READY=1")
        self._log_setup("ready")
        try:
            self._run_event_loop()
        finally:
            self._shut_down()
        log.info("stopped")

    def _run_event_loop(self) -> None:
        last_tick_s = time.monotonic()
        health_due_s = last_tick_s + HEALTH_INTERVAL_S / 2
        reported_states: list[SourceState] | None = None
        while not self._is_stop_requested:
            self._run_next_task()
            now_s = time.monotonic()
            if now_s - last_tick_s < _TICK_INTERVAL_S:
                continue
            self._run_tick(now_s, min(now_s - last_tick_s, _MAX_COUNTED_TICK_S))
            last_tick_s = now_s
            states = [supervisor.state for supervisor in self._current.supervisors]
            has_state_changed = reported_states is not None and states != reported_states
            if now_s >= health_due_s or has_state_changed:
                health_due_s = now_s + HEALTH_INTERVAL_S
                reported_states = states
                self._publish_health(now_s)

    def _run_next_task(self) -> None:
        try:
            task = self._tasks.get(timeout=_TICK_INTERVAL_S)
        except queue.Empty:
            return
        task()

    def _run_tick(self, now_s: float, elapsed_s: float) -> None:
        self._publish_messages(self._tracker.advance_time(now_s))
        self._store_ignored_alerts(now_s)
        self._control_socket.serve_request(partial(self._publish_test_alert, now_s))
        if self._is_reload_requested and not self._is_reloading:
            self._is_reload_requested = False
            self._is_reloading = True
            threading.Thread(target=self._prepare_reload, args=(self._current,), name="reload", daemon=True).start()
        for supervisor in self._current.supervisors:
            supervisor.check_timeouts(elapsed_s)

    def _shut_down(self) -> None:
        notify_systemd("STOPPING=1")
        for supervisor in self._current.supervisors:
            supervisor.stop()
        self._publish_messages(self._tracker.end_all_alerts(time.monotonic()))
        self._store_ignored_alerts(time.monotonic(), is_final=True)
        deadline_s = time.monotonic() + _CLOSE_TIMEOUT_S
        for supervisor in self._current.supervisors:
            supervisor.wait_until_closed(deadline_s - time.monotonic())

    def _route_result(self, item: SourceResult) -> None:
        self._publish_messages(self._router.route_result(item.source, item.context, item.result))

    def _publish_test_alert(self, now_s: float) -> None:
        context = SourceContext("test-alert", "test", clock_offset_s=now_s, hold_time_s=_TEST_HOLD_TIME_S)
        self._publish_messages(self._tracker.add_detection(_TEST_DETECTION, context).alerts)

    def _publish_messages(self, messages: Iterable[Alert | Detail]) -> None:
        for message in messages:
            self._outputs.send_message(message)
            if message.type == "alert" and message.state != "update":
                log.info(message.topic, label=message.label, id=message.id, reason=message.reason)

    def _publish_health(self, now_s: float) -> None:
        supervisors = self._current.supervisors
        health = self._health.create_message(
            self._current.setup.config.node,
            [supervisor.collect_health() for supervisor in supervisors],
            source_warnings=[warning for supervisor in supervisors for warning in supervisor.warnings],
            queued_result_count=self._tasks.qsize(),
            now_s=now_s,
        )
        self._outputs.send_message(health)
        notify_systemd(f"STATUS={format_service_status(health)}")
        if all(supervisor.is_responsive for supervisor in supervisors):
            notify_systemd("WATCHDOG=1")

    def _store_ignored_alerts(self, now_s: float, *, is_final: bool = False) -> None:
        for ignored in self._router.engine.ignore_list.collect_alerts(now_s, is_final=is_final):
            self._outputs.store_ignored_alert(ignored.alert, ignored.rule_name)

    def _log_setup(self, event: str) -> None:
        config = self._current.setup.config
        log.info(event, node=config.node.name, publishing=config.zmq.bind, page=self._outputs.page_url or "off")

    def _prepare_setup(self, setup: NodeSetup, current: _PreparedSetup | None) -> _PreparedSetup:
        """Warm up what `setup` needs, and reuse the unchanged parts of `current`."""
        supervisors_by_name: dict[str, SourceSupervisor] = {}
        if current:
            if setup.models.fingerprint == current.setup.models.fingerprint:
                setup = replace(setup, models=current.setup.models)
            supervisors_by_name = _find_reusable_supervisors(current, setup)
        added_specs = [spec for spec in setup.source_specs if spec.name not in supervisors_by_name]
        worker_count = setup.config.node.workers
        # FFT plans are cached for each thread, so a new receiver needs a new pool. An unreferenced pool's threads end.
        has_new_receiver = any(spec.kind == "rf" for spec in added_specs)
        if current and worker_count == current.setup.config.node.workers and not has_new_receiver:
            executor = current.settings.executor
        else:
            rf_specs = [spec for spec in setup.source_specs if spec.kind == "rf"]
            warm_ups = [partial(warm_up_source, spec, setup.models) for spec in rf_specs]
            executor = create_warmed_pool(worker_count, warm_ups)
        settings = ProcessorSettings(setup.models, executor, setup.is_fused)
        for spec in added_specs:
            supervisors_by_name[spec.name] = self._prepare_supervisor(spec, settings)
        for spec in added_specs:
            if not (spec.error or spec.is_packet_source):
                self._outputs.prepare_source(spec.sensor, spec.sample_rate)
        if added_specs:
            trim_heap()
        supervisors = [supervisors_by_name[spec.name] for spec in setup.source_specs]
        return _PreparedSetup(setup, settings, supervisors, setup.models.get_needed_capabilities(setup.config))

    def _prepare_supervisor(self, spec: SourceSpec, settings: ProcessorSettings) -> SourceSupervisor:
        supervisor = SourceSupervisor(
            spec,
            create_pipeline=partial(self._create_pipeline, spec),
            on_result=lambda item: self._tasks.put(partial(self._route_result, item)),
            on_fault=lambda error: self._tasks.put(partial(_raise_error, error)),
        )
        supervisor.prepare(partial(warm_up_source, spec, settings.models, settings.executor))
        return supervisor

    def _create_pipeline(self, spec: SourceSpec, source: Source | PacketSource) -> BasePipeline:
        callbacks = self._outputs.attach_source(spec.name, source)
        return create_pipeline(
            source,
            self._current.settings,
            is_live=True,
            is_paced=spec.origin != "live",
            on_block=callbacks.on_block,
            on_epoch=create_epoch_callback(callbacks.on_spectrogram),
            get_settings=lambda: self._current.settings,
        )

    def _prepare_reload(self, current: _PreparedSetup) -> None:
        """Do the slow part of a reload. It runs on the reload thread."""
        try:
            setup = self._load_setup()
            if setup.config.node.state_dir != current.setup.config.node.state_dir:
                raise ConfigError("node.state_dir cannot change while the node runs; restart the node")
            self._tasks.put(partial(self._complete_reload, self._prepare_setup(setup, current)))
        except Exception as error:
            self._tasks.put(partial(self._abort_reload, error))

    def _complete_reload(self, prepared: _PreparedSetup) -> None:
        try:
            self._outputs.apply_config(prepared.setup.config, prepared.capabilities)
        except DronewatchError as error:
            for supervisor in set(prepared.supervisors) - set(self._current.supervisors):
                supervisor.stop()
            self._abort_reload(error)
            return
        self._apply_setup(prepared)
        self._is_reloading = False
        self._health.reload_error = None
        self._log_setup("reloaded")

    def _abort_reload(self, error: Exception) -> None:
        self._is_reloading = False
        self._health.reload_error = str(error) if isinstance(error, DronewatchError) else repr(error)
        log.error("not reloaded; the running configuration stays in force", error=self._health.reload_error)

    def _apply_setup(self, prepared: _PreparedSetup) -> None:
        previous = self._current
        config = prepared.setup.config
        if config.zmq.bind != previous.setup.config.zmq.bind:
            self._control_socket.close()
            self._control_socket = ControlSocket(config.zmq.bind)
        self._tracker.node_name = config.node.name
        self._tracker.known_aircraft.set_serials(config.node.known_aircraft)
        self._router.apply_settings(prepared.settings, config.ignore, time.monotonic())
        self._current = prepared
        removed = [supervisor for supervisor in previous.supervisors if supervisor not in prepared.supervisors]
        for supervisor in removed:
            supervisor.stop()
            self._outputs.detach_source(supervisor.spec.name)
        for supervisor in prepared.supervisors:
            if supervisor not in previous.supervisors:
                supervisor.start(removed)


def _find_reusable_supervisors(current: _PreparedSetup, setup: NodeSetup) -> dict[str, SourceSupervisor]:
    """Return, by source name, the supervisors that can keep running under `setup`. A failed source is retried."""
    source_configs = {spec.name: spec.config for spec in setup.source_specs}
    reusable = {}
    for supervisor in current.supervisors:
        spec = supervisor.spec
        has_same_config = source_configs.get(spec.name) == spec.config
        has_same_input = spec.is_packet_source or setup.models.has_same_input_format(current.setup.models, spec.sensor)
        if supervisor.state != "failed" and has_same_config and has_same_input:
            reusable[spec.name] = supervisor
    return reusable


def _raise_error(error: BaseException) -> None:
    raise error
