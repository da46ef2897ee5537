"""The connections from each open source to the outputs that consume its samples."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from dronewatch.outputs.evidence.pretrigger_buffer import PretriggerBuffer
from dronewatch.results import SpectrogramBlock
from dronewatch.sources.base import PacketSource, SampleBlock, Source

if TYPE_CHECKING:
    from dronewatch.outputs.evidence.collector import EvidenceCollector
    from dronewatch.outputs.web.live_state import LiveState


class PipelineCallbacks(NamedTuple):
    """The functions that a source's pipeline calls on its own thread."""

    on_block: Callable[[SampleBlock], None]
    on_spectrogram: Callable[[SpectrogramBlock], None]  # must precede the delivery of the same epoch's result


class _Attachment:
    """One source's consumers. A reload can replace them while the pipeline keeps the same callbacks."""

    def __init__(self, source: Source | PacketSource) -> None:
        self.source = source
        self.pretrigger_buffer: PretriggerBuffer | None = None
        self.on_spectrogram: Callable[[SpectrogramBlock], None] | None = None

    def add_block(self, block: SampleBlock) -> None:
        pretrigger_buffer = self.pretrigger_buffer  # read once, because another thread can clear the attribute
        if pretrigger_buffer:
            pretrigger_buffer.append_block(block)

    def add_spectrogram(self, block: SpectrogramBlock) -> None:
        if self.on_spectrogram:
            self.on_spectrogram(block)


class SourceAttachments:
    """The open sources, by name. Every method is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._attachments: dict[str, _Attachment] = {}
        self._collector: EvidenceCollector | None = None
        self._live_state: LiveState | None = None

    def set_consumers(self, collector: "EvidenceCollector | None", live_state: "LiveState | None") -> None:
        """Connect every current and future source to these outputs. An unchanged output keeps its samples."""
        with self._lock:
            if collector is not self._collector:
                self._collector = collector
                for name, attachment in self._attachments.items():
                    self._connect_collector(name, attachment)
            if live_state is not self._live_state:
                self._live_state = live_state
                for name, attachment in self._attachments.items():
                    self._connect_live_state(name, attachment)

    def attach_source(self, name: str, source: Source | PacketSource) -> PipelineCallbacks:
        attachment = _Attachment(source)
        with self._lock:
            self._attachments[name] = attachment
            self._connect_collector(name, attachment)
            self._connect_live_state(name, attachment)
        return PipelineCallbacks(attachment.add_block, attachment.add_spectrogram)

    def detach_source(self, name: str) -> None:
        with self._lock:
            self._attachments.pop(name, None)
            if self._collector:
                self._collector.detach_source(name)
            if self._live_state:
                self._live_state.detach_source(name)

    def detach_all_sources(self) -> None:
        for name in list(self._attachments):
            self.detach_source(name)

    def _connect_collector(self, name: str, attachment: _Attachment) -> None:
        if self._collector is None or isinstance(attachment.source, PacketSource):
            attachment.pretrigger_buffer = None
        else:
            attachment.pretrigger_buffer = PretriggerBuffer(attachment.source)
            self._collector.attach_source(name, attachment.pretrigger_buffer)

    def _connect_live_state(self, name: str, attachment: _Attachment) -> None:
        if self._live_state is None:
            attachment.on_spectrogram = None
        else:
            attachment.on_spectrogram = self._live_state.attach_source(name, attachment.source)
