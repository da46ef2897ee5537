"""Distribution of messages and results to every output of a node or a replay."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from dronewatch.config.outputs import WebConfig
from dronewatch.errors import DronewatchError
from dronewatch.messages import Alert, Health, Message, OutputHealth, Sensor
from dronewatch.outputs.attachments import PipelineCallbacks, SourceAttachments
from dronewatch.outputs.capabilities import NodeCapabilities
from dronewatch.outputs.config import OutputsConfig
from dronewatch.outputs.curve import ServerKeys, load_server_keys
from dronewatch.outputs.emitter_inventory import EmitterInventory
from dronewatch.outputs.queued_writer import QueuedWriter
from dronewatch.outputs.sinks.group import SinkGroup
from dronewatch.outputs.state_directory import open_state_directory
from dronewatch.outputs.zeromq import Publisher
from dronewatch.results import AcceptedDetection, EpochResult, SourceContext
from dronewatch.sources.base import PacketSource, Source

if TYPE_CHECKING:
    from dronewatch.outputs.alert_store import AlertStore
    from dronewatch.outputs.evidence.archive import EvidenceArchive
    from dronewatch.outputs.evidence.collector import EvidenceCollector
    from dronewatch.outputs.web.live_state import LiveState

_CLOSE_TIMEOUT_S = 0.6  # for the history, the evidence and all sinks together


class OutputDispatcher:
    """Opens the configured outputs, and imports an output's libraries only if that output is configured.

    Any thread may call `prepare_source` and the methods that attach or detach sources. A single thread calls all
    the others, of which `send_message` waits at most for a brief database commit, and `add_result` for nothing.
    """

    def __init__(self, config: OutputsConfig, capabilities: NodeCapabilities) -> None:
        self.publisher: Publisher | None = None
        self.page_url: str | None = None
        self._config = config
        self._capabilities = capabilities
        self._attachments = SourceAttachments()
        self._emitter_inventory = EmitterInventory()
        self._state_directory: Path | None = None
        self._store: AlertStore | None = None
        self._archive: EvidenceArchive | None = None
        self._collector: EvidenceCollector | None = None
        self._live_state: LiveState | None = None
        self._sinks: SinkGroup | None = None
        # The settings with which the publisher and the web server are currently open.
        self._publisher_settings: tuple[str, ServerKeys | None] | None = None
        self._web_config: WebConfig | None = None
        # Resources close in reverse order, so the writers finish while the state directory is still locked.
        self._resources = ExitStack()
        self._publisher_resources = self._resources.enter_context(ExitStack())
        self._state_resources = self._resources.enter_context(ExitStack())
        self._web_resources = self._resources.enter_context(ExitStack())
        self._resources.callback(self._close_writers)
        try:
            self._open_outputs(config, capabilities)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def apply_config(self, config: OutputsConfig, capabilities: NodeCapabilities) -> None:
        """Reopen the outputs whose settings differ, or raise and restore them. An open state directory is kept."""
        try:
            self._open_outputs(config, capabilities)
        except DronewatchError:
            self._open_outputs(self._config, self._capabilities)
            raise
        self._config = config
        self._capabilities = capabilities

    def prepare_source(self, sensor: Sensor, sample_rate: float) -> None:
        """Do the slow initialisation for a source that will be attached later."""
        if self._archive:
            self._archive.prepare_source(sensor, sample_rate)

    def attach_source(self, name: str, source: Source | PacketSource) -> PipelineCallbacks:
        """Add an open source, replacing any earlier source with the same `name`."""
        return self._attachments.attach_source(name, source)

    def detach_source(self, name: str) -> None:
        self._attachments.detach_source(name)

    def detach_all_sources(self) -> None:
        self._attachments.detach_all_sources()

    def set_emitter_inventory(self, inventory: EmitterInventory) -> None:
        """Replace the emitter table that the web server shows."""
        self._emitter_inventory = inventory

    def add_result(
        self, result: EpochResult, context: SourceContext, accepted_detections: Sequence[AcceptedDetection]
    ) -> None:
        """Pass one epoch's result to the evidence collector and the web page."""
        if self._collector:
            self._collector.add_detections(context, result.end_s, accepted_detections)
        if self._live_state:
            self._live_state.add_result(context.name, result, [accepted.detection for accepted in accepted_detections])

    def send_message(self, message: Message) -> None:
        """Store an alert before publishing it. Detail messages go to the publisher only."""
        if self._store and isinstance(message, Alert):
            self._store.commit_alert(message)
        if self.publisher:
            self.publisher.send_message(message)
        if not isinstance(message, Alert | Health):
            return
        if self._sinks:
            self._sinks.send_message(message)
        if self._live_state:
            self._live_state.add_message(message)
        if self._archive and isinstance(message, Health):
            self._archive.schedule_pruning()
        elif self._collector and isinstance(message, Alert):
            if message.state == "end":
                self._collector.end_alert(message.id)
            else:
                self._collector.open_alert(message.id)

    def store_ignored_alert(self, alert: Alert, rule_name: str) -> None:
        """Write an alert that a rule has suppressed to the history, and to no other output."""
        if self._store:
            self._store.enqueue_ignored_alert(alert, rule_name)

    def get_health(self) -> list[OutputHealth]:
        reports = [writer.get_health() for writer in self._writers]
        if self._sinks:
            reports.extend(self._sinks.get_health())
        return reports

    def get_warnings(self) -> list[str]:
        return self._store.warnings if self._store else []

    @property
    def _writers(self) -> list[QueuedWriter[Any]]:
        return [writer for writer in (self._store, self._archive) if writer]

    def _open_outputs(self, config: OutputsConfig, capabilities: NodeCapabilities) -> None:
        self._open_publisher(config)
        self._open_history(config)
        self._open_evidence(config)
        self._open_web_server(config, capabilities)
        self._attachments.set_consumers(self._collector, self._live_state)
        if self._sinks:
            self._sinks.apply_config(config)
        else:
            self._sinks = SinkGroup(config)

    def _open_publisher(self, config: OutputsConfig) -> None:
        if config.zmq is None:
            return
        keys = load_server_keys(config.zmq.secret_key, config.zmq.clients) if config.zmq.secret_key else None
        settings = (config.zmq.bind, keys)
        if settings == self._publisher_settings:
            return
        self.publisher = None
        self._publisher_settings = None
        self._publisher_resources.close()
        self.publisher = self._publisher_resources.enter_context(Publisher(config.zmq.bind, keys))
        self._publisher_settings = settings

    def _open_history(self, config: OutputsConfig) -> None:
        """The web page shows the history, so without `state_dir` it gets a temporary state directory."""
        if self._state_directory or not (config.node.state_dir or config.web):
            return
        from dronewatch.outputs.alert_store import AlertStore

        state_directory = self._state_resources.enter_context(open_state_directory(config.node.state_dir))
        self._store = AlertStore(state_directory)
        self._state_directory = state_directory

    def _open_evidence(self, config: OutputsConfig) -> None:
        if self._state_directory is None:
            return
        from dronewatch.outputs.evidence.archive import EvidenceArchive
        from dronewatch.outputs.evidence.collector import EvidenceCollector

        if config.evidence.max_mb:
            self._archive = self._archive or EvidenceArchive(self._state_directory, config.evidence)
            self._collector = self._collector or EvidenceCollector(self._archive)
        else:
            self._collector = None
        if self._archive:
            self._archive.set_limits(config.evidence)

    def _open_web_server(self, config: OutputsConfig, capabilities: NodeCapabilities) -> None:
        if self._live_state:
            self._live_state.set_node(config.node, capabilities)
        if config.web == self._web_config:
            return
        self.page_url = None
        self._web_config = None
        self._web_resources.close()
        if config.web and self._state_directory:
            from dronewatch.outputs.web.live_state import LiveState
            from dronewatch.outputs.web.server import run_web_server

            self._live_state = self._live_state or LiveState(config.node, capabilities)
            server = run_web_server(
                config.web, self._live_state, self._state_directory, lambda: self._emitter_inventory
            )
            self.page_url = self._web_resources.enter_context(server)
            self._web_config = config.web

    def _close_writers(self) -> None:
        """Close the queued outputs, and clear them so that a late call cannot restart their threads."""
        writers = self._writers
        sinks = self._sinks
        self._store = self._archive = self._sinks = None
        deadline_s = time.monotonic() + _CLOSE_TIMEOUT_S
        for writer in writers:
            writer.close(deadline_s - time.monotonic())
        if sinks:
            sinks.close(deadline_s - time.monotonic())
