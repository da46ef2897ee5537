"""The connection from one source to its processor, with or without a capture thread."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, TypeVar

from dronewatch.errors import DronewatchError
from dronewatch.node.capture import CaptureThread, PacketCapture, SampleCapture
from dronewatch.node.packet_processor import PacketProcessor
from dronewatch.node.processors import EpochCallback, ProcessorSettings, create_processor
from dronewatch.results import EpochResult, SpectrogramBlock
from dronewatch.sources.base import CaptureSegment, PacketBatch, PacketSource, SampleBlock, Source
from dronewatch.sources.tuner import compute_read_size

if TYPE_CHECKING:
    from dronewatch.rf.epoch import IqEpoch

# Above this fill fraction of its ring buffer, a live pipeline sheds classification to reduce the backlog.
_OVERLOAD_FILL_FRACTION = 0.5

_Block = TypeVar("_Block")


class BasePipeline(ABC):
    """A capture thread, a buffer and a processor.

    If `is_live`, capture never waits for the processor; otherwise it waits, and loses nothing. `is_paced` limits a
    source to real time. When `get_settings` returns new settings, they apply from the next epoch, without
    interrupting capture.
    """

    source: Source | PacketSource
    capture: CaptureThread

    def __init__(self, settings: ProcessorSettings, get_settings: Callable[[], ProcessorSettings] | None) -> None:
        self.end_s = 0.0  # of the latest result
        self.active_epoch_index: int | None = None  # None while the pipeline waits for its source
        self._get_settings = get_settings or (lambda: settings)

    @property
    def counts(self) -> Counter[str]:
        """The health counts of the source, the buffer and the processor. It is thread-safe."""
        return self.capture.counts + Counter(dict(self._get_processor_counts()))

    def read_results(self) -> Generator[EpochResult]:
        """Start capture, and yield results until the source ends. A source's error is raised after its results."""
        self._start_capture()
        try:
            for result in self._process_blocks():
                self.end_s = result.end_s
                yield result
        finally:
            self.active_epoch_index = None
            self.stop()
        if self.capture.error:
            raise self.capture.error

    def stop(self) -> None:
        """Make `read_results` end after the data that is already captured. It is thread-safe."""
        self.capture.stop()

    def _start_capture(self) -> None:
        self.capture.start()

    def _read_epochs(self, read_block: Callable[[], _Block | None]) -> Iterator[_Block]:
        """Yield what `read_block` returns until that is None, and maintain `active_epoch_index`."""
        for epoch_index in count():
            self.active_epoch_index = None
            block = read_block()
            self.active_epoch_index = epoch_index
            if block is None:
                return
            yield block

    @abstractmethod
    def _get_processor_counts(self) -> Counter[str]: ...

    @abstractmethod
    def _process_blocks(self) -> Iterator[EpochResult]: ...


class PacketPipeline(BasePipeline):
    """The pipeline of a packet source. A paced source is a file, which can wait, so it loses nothing even if live.

    If `reads_inline`, the caller's thread reads the source, unpaced, and `stop` has no effect. Reading and decoding
    both hold the GIL, so a second thread costs a quarter more time.
    """

    source: PacketSource
    capture: PacketCapture

    def __init__(
        self,
        source: PacketSource,
        settings: ProcessorSettings,
        *,
        is_live: bool = False,
        is_paced: bool = False,
        reads_inline: bool = False,
        get_settings: Callable[[], ProcessorSettings] | None = None,
    ) -> None:
        super().__init__(settings, get_settings)
        self.source = source
        self._reads_inline = reads_inline
        self.capture = PacketCapture(source, is_paced=is_paced, is_lossless=is_paced or not is_live)
        self._processor = PacketProcessor(settings.models.decoders, is_live=is_live)

    def _get_processor_counts(self) -> Counter[str]:
        return self._processor.counts

    def _process_blocks(self) -> Iterator[EpochResult]:
        for batch in self._read_batches_inline() if self._reads_inline else self._read_epochs(self.capture.buffer.read):
            self._processor.decoders = self._get_settings().models.decoders
            yield from self._processor.process_batch(batch)
        yield from self._processor.flush_results()

    def _start_capture(self) -> None:
        if not self._reads_inline:
            self.capture.start()

    def _read_batches_inline(self) -> Iterator[PacketBatch]:
        try:
            with closing(self.source):
                yield from self.source.read_batches()
        except DronewatchError as error:  # it is raised after the pending results
            self.capture.error = error


class Pipeline(BasePipeline):
    """The pipeline of a source of samples. New settings replace its processor."""

    source: Source
    capture: SampleCapture

    def __init__(
        self,
        source: Source,
        settings: ProcessorSettings,
        *,
        is_live: bool = False,
        is_paced: bool = False,
        block_size: int | None = None,
        on_block: Callable[[SampleBlock], None] | None = None,
        on_epoch: EpochCallback | None = None,
        get_settings: Callable[[], ProcessorSettings] | None = None,
    ) -> None:
        super().__init__(settings, get_settings)
        self.source = source
        self._settings = settings
        self._is_live = is_live
        self._on_block = on_block
        self._on_epoch = on_epoch
        self._processor = create_processor(source, settings, on_epoch)
        epoch_samples = self._processor.epoch_samples
        if block_size is None:
            real_time_block_size = max(epoch_samples // 2, compute_read_size(source.sample_rate))
            block_size = real_time_block_size if is_live or is_paced else epoch_samples
        self.capture = SampleCapture(
            source, block_size=block_size, epoch_samples=epoch_samples, is_paced=is_paced, is_lossless=not is_live
        )

    def _get_processor_counts(self) -> Counter[str]:
        return self._processor.counts

    def _process_blocks(self) -> Iterator[EpochResult]:
        ring_buffer = self.capture.buffer
        epoch_samples = self._processor.epoch_samples
        # The two differ after a processor is replaced: its segment starts within the captured one.
        captured_segment = processor_segment = CaptureSegment(0.0, None)
        segment_samples = 0  # in `captured_segment`
        for block in self._read_epochs(partial(ring_buffer.read, epoch_samples)):
            if self._on_block:
                self._on_block(block)
            if block.segment is not captured_segment:
                captured_segment = processor_segment = block.segment
                segment_samples = 0
            settings = self._get_settings()
            if settings != self._settings:
                yield from self._processor.flush_results(is_final=True)
                self._replace_processor(settings)
                start_s = captured_segment.start_s + segment_samples / self.source.sample_rate
                processor_segment = CaptureSegment(start_s, captured_segment.center_hz)
            segment_samples += len(block.samples)
            is_overloaded = self._is_live and ring_buffer.fill_fraction > _OVERLOAD_FILL_FRACTION
            yield from self._processor.process_block(
                SampleBlock(block.samples, processor_segment), is_overloaded=is_overloaded
            )
            if self._is_live and not ring_buffer.is_ready(epoch_samples):
                yield from self._processor.flush_results(is_final=False)
        yield from self._processor.flush_results(is_final=True)

    def _replace_processor(self, settings: ProcessorSettings) -> None:
        processor = create_processor(self.source, settings, self._on_epoch)
        processor.counts.update(self._processor.counts)
        self._processor = processor
        self._settings = settings


def create_pipeline(
    source: Source | PacketSource,
    settings: ProcessorSettings,
    *,
    is_live: bool = False,
    is_paced: bool = False,
    reads_inline: bool = False,
    block_size: int | None = None,
    on_block: Callable[[SampleBlock], None] | None = None,
    on_epoch: EpochCallback | None = None,
    get_settings: Callable[[], ProcessorSettings] | None = None,
) -> PacketPipeline | Pipeline:
    """Return the pipeline for any source. `reads_inline` applies to packets, and the next three to samples."""
    if isinstance(source, PacketSource):
        return PacketPipeline(
            source, settings, is_live=is_live, is_paced=is_paced, reads_inline=reads_inline, get_settings=get_settings
        )
    return Pipeline(
        source,
        settings,
        is_live=is_live,
        is_paced=is_paced,
        block_size=block_size,
        on_block=on_block,
        on_epoch=on_epoch,
        get_settings=get_settings,
    )


def run_synchronously(source: Source, settings: ProcessorSettings) -> Iterator[EpochResult]:
    """Yield the results of a source whose blocks are whole epochs, without a thread or a ring buffer.

    Feedback to a sweep then takes effect at a deterministic time.
    """
    processor = create_processor(source, settings)
    for block in source.read_blocks(processor.epoch_samples):
        yield from processor.process_block(block._replace(samples=block.samples.copy()))
    yield from processor.flush_results(is_final=True)


def create_epoch_callback(*on_spectrograms: Callable[[SpectrogramBlock], None]) -> EpochCallback | None:
    """Return an `on_epoch` callback that passes each epoch's spectrogram to `on_spectrograms`, if there are any."""

    def send_spectrogram(epoch: "IqEpoch") -> None:
        block = epoch.to_spectrogram_block()
        for on_spectrogram in on_spectrograms:
            on_spectrogram(block)

    return send_spectrogram if on_spectrograms else None
