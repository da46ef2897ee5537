"""The thread that opens one source, runs its pipeline, and reopens its device after a failure."""

import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import structlog

from dronewatch.backoff import ExponentialBackoff
from dronewatch.errors import DeviceError, DronewatchError, ThreadStallError
from dronewatch.messages import Sensor, SourceHealth, SourceState
from dronewatch.node.pipeline import BasePipeline
from dronewatch.node.result_router import SourceResult, create_source_context
from dronewatch.sources.base import PacketSource, Source, SourceSpec

# The delay before a device is reopened. The maximum is short enough to detect within 5 s of the device's return.
_INITIAL_RETRY_DELAY_S = 0.2
_MAX_RETRY_DELAY_S = 1.5
# Exceeds READ_TIMEOUT_S (1.0 s), so it triggers only if a driver blocks inside a read.
_READ_STALL_TIMEOUT_S = 1.5
_OPEN_TIMEOUT_S = 60.0  # a USRP first loads its FPGA
_CLOSE_TIMEOUT_S = 0.5
_HANDOVER_TIMEOUT_S = 5.0  # for a device to be released after a reload
# A thread that is blocked in a driver may hold the device, which only the end of the process releases. The process
# exits with more blocked threads than this, or with any after this long without a result.
_MAX_BLOCKED_THREADS = 8
_BLOCKED_THREAD_TIMEOUT_S = 120.0
# An epoch takes milliseconds. After this long the process exits, and after a fraction of it the watchdog is withheld.
_EPOCH_TIMEOUT_S = 10.0
_RESPONSIVE_TIMEOUT_FRACTION = 0.2
_MAX_CLOCK_ERROR_S = 0.5  # between source time and node time, before the offset is measured again
_AVERAGED_EPOCH_COUNT = 64  # for the level and the clipped fraction
# Above these, the state is `clipping`. A receiver clips only during strong bursts, and at 1% their distortion is about
# as strong as the noise of an 8-bit converter, so it hides weak signals. A microphone clips in every gust of wind.
_MAX_CLIPPED_FRACTIONS: dict[Sensor, float] = {"rf": 0.01, "acoustic": 0.2}

log = structlog.get_logger()


class _EpochLevel(NamedTuple):
    level_dbfs: float
    clipped_fraction: float


class SourceSupervisor:
    """Runs one source on its own thread. Call `prepare`, then `start`, and then `check_timeouts` periodically.

    `on_result` and `on_fault` are called on that thread. A fault is an exception that a retry cannot correct.
    """

    def __init__(
        self,
        spec: SourceSpec,
        *,
        create_pipeline: Callable[[Source | PacketSource], BasePipeline],
        on_result: Callable[[SourceResult], None],
        on_fault: Callable[[BaseException], None],
    ) -> None:
        self.spec = spec
        self.state: SourceState = "starting"
        self._create_pipeline = create_pipeline
        self._on_result = on_result
        self._on_fault = on_fault
        self._error: str | None = None
        self._pipeline: BasePipeline | None = None
        self._predecessors: Sequence[SourceSupervisor] = ()
        self._blocked_threads: list[threading.Thread] = []
        self._last_result_s = time.monotonic()
        # The epoch that was being processed at the last check, and for how long it has been.
        self._active_epoch_index: int | None = None
        self._active_epoch_s = 0.0
        self._recent_levels: deque[_EpochLevel] = deque(maxlen=_AVERAGED_EPOCH_COUNT)
        self._previous_counts: Counter[str] = Counter()  # of the pipelines that have ended
        self._reported_counts: Counter[str] = Counter()
        self._logged_warnings: Sequence[str] = ()
        self._counts_lock = threading.Lock()  # so that a pipeline that ends is counted exactly once
        self._prepared_event = threading.Event()
        self._start_event = threading.Event()
        self._stop_event = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_responsive(self) -> bool:
        """False while an epoch is approaching its timeout."""
        return self._active_epoch_s < _RESPONSIVE_TIMEOUT_FRACTION * _EPOCH_TIMEOUT_S

    @property
    def warnings(self) -> list[str]:
        """The current limitations of an open packet source, each with the source's name."""
        return [f"{self.spec.name}: {warning}" for warning in self._logged_warnings] if self._pipeline else []

    def prepare(self, warm_up: Callable[[], None]) -> None:
        """Start the thread, and wait until it has run `warm_up`. FFT plans are cached for each thread."""
        self._thread = threading.Thread(target=self._run, args=(warm_up,), name="detector", daemon=True)
        self._thread.start()
        self._prepared_event.wait()

    def start(self, predecessors: "Sequence[SourceSupervisor]" = ()) -> None:
        """Make the thread open the source, after the stopped `predecessors` have released their devices."""
        self._predecessors = predecessors
        self._start_event.set()

    def stop(self) -> None:
        self._stop_event.set()
        self._start_event.set()
        pipeline = self._pipeline
        if pipeline:
            pipeline.stop()

    def join_thread(self, timeout_s: float) -> None:
        """After `stop`, wait for the supervisor's own thread, which may still be opening the device."""
        if self._thread:
            self._thread.join(timeout_s)

    def wait_until_closed(self, timeout_s: float) -> None:
        """After `stop`, wait for the capture thread to close the device."""
        pipeline = self._pipeline
        if pipeline and pipeline.capture.thread.is_alive():
            pipeline.capture.thread.join(max(0.0, timeout_s))

    def check_timeouts(self, elapsed_s: float) -> None:
        """Abandon a blocked read, and raise ThreadStallError if the processor or a worker is blocked."""
        pipeline = self._pipeline
        if pipeline and self.spec.is_device and _is_stalled(pipeline):
            pipeline.stop()
        epoch_index = pipeline.active_epoch_index if pipeline else None
        is_same_epoch = epoch_index is not None and epoch_index == self._active_epoch_index
        self._active_epoch_index = epoch_index
        self._active_epoch_s = self._active_epoch_s + elapsed_s if is_same_epoch else 0.0
        if self._active_epoch_s > _EPOCH_TIMEOUT_S:
            raise ThreadStallError(f"{self.spec.name}: an epoch was not processed within {_EPOCH_TIMEOUT_S:g} s")

    def collect_health(self) -> SourceHealth:
        """Return the source's health. Its state describes the interval since the previous call."""
        with self._counts_lock:
            pipeline = self._pipeline
            counts = self._previous_counts + (pipeline.counts if pipeline else Counter())
        recent_counts = counts - self._reported_counts
        self._reported_counts = counts
        levels = list(self._recent_levels.copy()) if pipeline else []
        clipped_fraction = statistics.fmean(level.clipped_fraction for level in levels) if levels else 0.0
        state = self.state
        if state == "running":
            is_clipping = clipped_fraction > _MAX_CLIPPED_FRACTIONS[self.spec.sensor]
            # Frames in a file or on a pipe may be any time apart.
            expects_data = self.spec.is_device or not self.spec.is_packet_source
            is_stalled = pipeline is not None and expects_data and _is_stalled(pipeline)
            state = _get_running_state(recent_counts, is_stalled=is_stalled, is_clipping=is_clipping)
        source = pipeline.source if pipeline else None
        return SourceHealth(
            source=self.spec.name,
            sensor=self.spec.sensor,
            state=state,
            error=self._error,
            sample_rate=None if source is None or isinstance(source, PacketSource) else source.sample_rate,
            offset_s=round(pipeline.end_s, 3) if pipeline else None,
            samples_lost=counts["samples_lost"],
            work_shed=counts["classifications_shed"] + counts["weak_searches_shed"],
            clipped_share=round(clipped_fraction, 4),
            noise_floor_dbfs=round(statistics.median(level.level_dbfs for level in levels), 1) if levels else None,
            buffer_fill=round(pipeline.capture.buffer.fill_fraction, 3) if pipeline else 0.0,
            counts=counts,
        )

    def _run(self, warm_up: Callable[[], None]) -> None:
        try:
            with suppress(DronewatchError):  # opening the source raises it again, and health then reports it
                warm_up()
            self._prepared_event.set()
            self._start_event.wait()
            self._wait_for_predecessors()
            self._log_source_format()
            self._supervise_source()
        except BaseException as error:  # the node must exit, and not keep running without this source
            self._on_fault(error)
            self._prepared_event.set()

    def _wait_for_predecessors(self) -> None:
        for predecessor in self._predecessors:
            predecessor.join_thread(_HANDOVER_TIMEOUT_S)
            predecessor.wait_until_closed(_HANDOVER_TIMEOUT_S)
        self._predecessors = ()

    def _log_source_format(self) -> None:
        if self.spec.description and not self._stop_event.is_set():
            log.info("source format", source=self.spec.name, format=self.spec.description)
            for warning in self.spec.warnings:
                log.warning(warning)

    def _supervise_source(self) -> None:
        backoff = ExponentialBackoff(_INITIAL_RETRY_DELAY_S, _MAX_RETRY_DELAY_S)
        backoff.get_next_delay_s()  # the shortest delay applies only to a device that was running
        while not self._stop_event.is_set():
            try:
                self._run_pipeline(self._open_source())
                if not self.spec.is_device or self._stop_event.is_set():
                    self._set_state("ended")
                    return
                raise DeviceError(f"a read did not return within {_READ_STALL_TIMEOUT_S:g} s")
            except DronewatchError as error:
                if not self.spec.is_device:
                    self._set_state("failed", str(error))
                    return
                if self.state == "running":
                    backoff.reset()
                self._set_state("absent", str(error))
            self._release_device()
            self._stop_event.wait(backoff.get_next_delay_s())

    def _open_source(self) -> Source | PacketSource:
        """Open the source on another thread, because a driver can block indefinitely."""
        future: Future[Source | PacketSource] = Future()

        def open_source() -> None:
            try:
                future.set_result(self.spec.open_source())
            except BaseException as error:
                future.set_exception(error)

        thread = threading.Thread(target=open_source, name="open", daemon=True)
        thread.start()
        thread.join(_OPEN_TIMEOUT_S)
        if not future.done():
            self._blocked_threads.append(thread)
            future.add_done_callback(_close_late_source)
            raise DeviceError(f"the source did not open within {_OPEN_TIMEOUT_S:g} s")
        return future.result()

    def _run_pipeline(self, source: Source | PacketSource) -> None:
        if self._stop_event.is_set():
            source.close()
            return
        try:
            pipeline = self._create_pipeline(source)
        except BaseException:
            source.close()
            raise
        self._pipeline = pipeline
        if self._stop_event.is_set():  # `stop` was called before it could see the pipeline
            pipeline.stop()
        if not self.spec.is_device:
            self._set_state("running")
        context = create_source_context(source, self.spec.origin, name=self.spec.name, clock_offset_s=time.monotonic())
        for result in pipeline.read_results():
            self._last_result_s = time.monotonic()
            self._set_state("running")
            # The offset changes when the sample clock has drifted, or the source has stalled.
            clock_offset_s = self._last_result_s - pipeline.capture.buffer.unread_s - result.end_s
            if abs(clock_offset_s - context.clock_offset_s) > _MAX_CLOCK_ERROR_S:
                context = replace(context, clock_offset_s=clock_offset_s)
            if isinstance(source, PacketSource):
                self._log_new_warnings(source.warnings)
            else:
                self._recent_levels.append(_EpochLevel(result.level_dbfs, result.clipped_fraction))
            self._on_result(SourceResult(source, context, result))

    def _log_new_warnings(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            if warning not in self._logged_warnings:
                log.warning(warning, source=self.spec.name)
        self._logged_warnings = tuple(warnings)

    def _release_device(self) -> None:
        """Wait for the device to be closed, or else abandon its capture thread."""
        pipeline = self._pipeline
        if pipeline:
            pipeline.capture.thread.join(_CLOSE_TIMEOUT_S)
            self._blocked_threads.append(pipeline.capture.thread)
            with self._counts_lock:
                self._previous_counts = self._previous_counts + pipeline.counts + Counter(device_losses=1)
                self._pipeline = None
        self._blocked_threads = [thread for thread in self._blocked_threads if thread.is_alive()]
        has_timed_out = time.monotonic() - self._last_result_s > _BLOCKED_THREAD_TIMEOUT_S
        if len(self._blocked_threads) > _MAX_BLOCKED_THREADS or (self._blocked_threads and has_timed_out):
            raise ThreadStallError(f"{self.spec.name}: the driver is blocked, and only a restart releases the device")

    def _set_state(self, state: SourceState, error: str | None = None) -> None:
        if self._stop_event.is_set() or (state == self.state and error == self._error):
            return
        self._error = error
        self.state = state
        log_event = log.info if state == "running" else log.warning
        error_field = {"error": error} if error else {}
        log_event(f"source {state}", source=self.spec.name, **error_field)


def _is_stalled(pipeline: BasePipeline) -> bool:
    return pipeline.capture.idle_s > _READ_STALL_TIMEOUT_S


def _get_running_state(recent_counts: Counter[str], *, is_stalled: bool, is_clipping: bool) -> SourceState:
    if any(
        recent_counts[key] for key in ("samples_lost", "packets_lost", "classifications_shed", "weak_searches_shed")
    ):
        return "overloaded"
    if is_stalled or 0 < recent_counts["epochs"] == recent_counts["silent_epochs"]:
        return "silent"
    return "clipping" if is_clipping else "running"


def _close_late_source(future: Future[Source | PacketSource]) -> None:
    """Release a device that opened after the timeout, so that the next attempt can open it."""
    with suppress(DronewatchError):
        if future.exception() is None:
            future.result().close()
