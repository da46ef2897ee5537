import threading
from collections import Counter
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from dronewatch.backoff import ExponentialBackoff
from dronewatch.errors import DeviceError, RecordingError, ThreadStallError
from dronewatch.node import supervisor as supervisor_module
from dronewatch.node.supervisor import SourceSupervisor
from dronewatch.results import EpochResult
from dronewatch.sources.base import SourceSpec
from support import TEST_TIMEOUT_S, wait_until


class FakePipeline:
    """Yields the results that are put in `items`, raises an exception among them, and ends at None."""

    def __init__(self, *items):
        self.source = SimpleNamespace(name="own name", sample_rate=1e6, tunings_hz=[915e6], close=Mock())
        self.end_s = 0.0
        self.active_epoch_index = None
        self.counts = Counter()
        capture_thread = threading.Thread()
        capture_thread.start()
        ring_buffer = SimpleNamespace(unread_s=0.0, fill_fraction=0.0)
        self.capture = SimpleNamespace(idle_s=0.0, buffer=ring_buffer, thread=capture_thread)
        self.items = SimpleQueue()
        for item in items:
            self.items.put(item)

    def read_results(self):
        for item in iter(self.items.get, None):
            if isinstance(item, Exception):
                raise item
            yield item

    def stop(self):
        self.items.put(None)


class SupervisorHarness:
    """A supervisor, and what it reports. Each attempt to open the source takes the next pipeline or exception."""

    def __init__(self, *attempts, is_device=True, sensor="rf"):
        self.results = []
        self.faults = []
        self._attempts = list(attempts)
        self._pipeline = None
        self.supervisor = SourceSupervisor(
            SourceSpec("receiver", sensor, "live", 1e6, self._open_source, is_device=is_device),
            create_pipeline=lambda source: self._pipeline,
            on_result=self.results.append,
            on_fault=self.faults.append,
        )

    def _open_source(self):
        attempt = self._attempts.pop(0)
        if isinstance(attempt, Exception):
            raise attempt
        self._pipeline = attempt
        return attempt.source


@pytest.fixture
def retry_delays_s(monkeypatch):
    """The delays that supervisors request before a retry. They wait for none of them."""
    delays_s = []

    class RecordingBackoff(ExponentialBackoff):
        def get_next_delay_s(self):
            delays_s.append(super().get_next_delay_s())
            return 0.0

    monkeypatch.setattr(supervisor_module, "ExponentialBackoff", RecordingBackoff)
    return delays_s


@pytest.fixture
def start_harness(retry_delays_s):
    harnesses = []

    def start_harness(*attempts, predecessors=(), **options):
        harness = SupervisorHarness(*attempts, **options)
        harnesses.append(harness)
        harness.supervisor.prepare(Mock())
        harness.supervisor.start(predecessors)
        return harness

    yield start_harness
    for harness in harnesses:
        harness.supervisor.stop()
        harness.supervisor.join_thread(TEST_TIMEOUT_S)


def test_constructor_starts_no_thread():
    threads = set(threading.enumerate())
    SupervisorHarness()
    assert set(threading.enumerate()) <= threads


def test_prepare_runs_warm_up_on_supervisor_thread_without_opening_source():
    harness = SupervisorHarness(AssertionError("the source was opened"))
    thread_names = []
    harness.supervisor.prepare(lambda: thread_names.append(threading.current_thread().name))
    assert thread_names == ["detector"]
    harness.supervisor.stop()
    harness.supervisor.join_thread(TEST_TIMEOUT_S)
    assert harness.faults == []


def test_file_results_carry_configured_name_and_source_ends(start_harness):
    results = [EpochResult(0.1), EpochResult(0.2)]
    harness = start_harness(FakePipeline(*results, None), is_device=False)
    harness.supervisor.join_thread(TEST_TIMEOUT_S)
    assert [item.result for item in harness.results] == results
    assert {item.context.name for item in harness.results} == {"receiver"}
    assert harness.supervisor.state == "ended"


def test_unreadable_file_fails_without_retry(start_harness):
    harness = start_harness(RecordingError("truncated"), is_device=False)
    harness.supervisor.join_thread(TEST_TIMEOUT_S)
    health = harness.supervisor.collect_health()
    assert health.state == "failed"
    assert health.error == "truncated"
    assert harness.faults == []


def test_retry_delay_doubles_to_maximum_and_resets_after_results(start_harness, retry_delays_s):
    absent = DeviceError("no such device")
    interrupted = FakePipeline(EpochResult(0.1), DeviceError("unplugged"))
    harness = start_harness(*[absent] * 4, interrupted, absent, FakePipeline(EpochResult(0.1)))
    wait_until(lambda: len(harness.results) == 2)
    assert retry_delays_s[1:] == [0.4, 0.8, 1.5, 1.5, 0.2, 0.4]  # the first is discarded before any attempt


def test_stalled_device_is_reopened_and_keeps_its_counts(start_harness):
    stalled = FakePipeline(EpochResult(0.1))
    stalled.counts["bursts"] = 3
    reopened = FakePipeline(EpochResult(0.1))
    reopened.counts["bursts"] = 4
    harness = start_harness(stalled, reopened)
    wait_until(lambda: harness.results)
    stalled.capture.idle_s = 2.0
    harness.supervisor.check_timeouts(0.1)
    wait_until(lambda: len(harness.results) == 2)
    assert harness.supervisor.collect_health().counts == {"bursts": 7, "device_losses": 1}


def test_unexpected_exception_is_reported_as_fault(start_harness):
    error = ZeroDivisionError()
    harness = start_harness(FakePipeline(error))
    harness.supervisor.join_thread(TEST_TIMEOUT_S)
    assert harness.faults == [error]


def test_blocked_epoch_withholds_watchdog_and_then_raises(start_harness):
    pipeline = FakePipeline(EpochResult(0.1))
    harness = start_harness(pipeline)
    wait_until(lambda: harness.results)
    for epoch_index in range(30):  # a different epoch at each check is progress
        pipeline.active_epoch_index = epoch_index
        harness.supervisor.check_timeouts(0.5)
    assert harness.supervisor.is_responsive
    harness.supervisor.check_timeouts(9.0)
    assert not harness.supervisor.is_responsive
    with pytest.raises(ThreadStallError, match=r"^receiver: .* within 10 s"):
        harness.supervisor.check_timeouts(1.5)


@pytest.mark.parametrize(
    ("counts", "expected_state"),
    [
        ({"samples_lost": 1}, "overloaded"),
        ({"classifications_shed": 1}, "overloaded"),
        ({"weak_searches_shed": 1}, "overloaded"),
        ({"epochs": 5, "silent_epochs": 5}, "silent"),
        ({"epochs": 5, "silent_epochs": 4}, "running"),
    ],
)
def test_state_reflects_counts_since_previous_report(counts, expected_state, start_harness):
    pipeline = FakePipeline(EpochResult(0.1))
    pipeline.counts.update(counts)
    harness = start_harness(pipeline)
    wait_until(lambda: harness.results)
    assert harness.supervisor.collect_health().state == expected_state
    assert harness.supervisor.collect_health().state == "running"


def test_health_reports_median_level_and_mean_clipping(start_harness):
    levels = [(-50.0, 0.0), (-40.0, 0.0), (-3.0, 0.9)]
    results = [EpochResult(0.1, level_dbfs=level_dbfs, clipped_fraction=fraction) for level_dbfs, fraction in levels]
    harness = start_harness(FakePipeline(*results))
    wait_until(lambda: len(harness.results) == 3)
    health = harness.supervisor.collect_health()
    assert health.noise_floor_dbfs == -40.0
    assert health.clipped_share == 0.3
    assert health.state == "clipping"


@pytest.mark.parametrize(
    ("sensor", "clipped_fraction", "expected_state"),
    [("rf", 0.005, "running"), ("rf", 0.07, "clipping"), ("acoustic", 0.07, "running"), ("acoustic", 0.3, "clipping")],
)
def test_clipping_threshold_depends_on_sensor(start_harness, sensor, clipped_fraction, expected_state):
    harness = start_harness(FakePipeline(EpochResult(0.1, clipped_fraction=clipped_fraction)), sensor=sensor)
    wait_until(lambda: harness.results)
    assert harness.supervisor.collect_health().state == expected_state


def test_source_opens_only_after_predecessor_has_closed(start_harness):
    has_closed = threading.Event()
    predecessor = Mock(SourceSupervisor)
    predecessor.wait_until_closed.side_effect = has_closed.wait
    harness = start_harness(FakePipeline(EpochResult(0.1)), predecessors=[predecessor])
    wait_until(lambda: predecessor.wait_until_closed.called)
    assert harness.supervisor.state == "starting"
    has_closed.set()
    wait_until(lambda: harness.results)


class ExclusiveDevice:
    """Opening it blocks until `open_allowed` is set, and fails while it is already open."""

    def __init__(self):
        self.is_open = False
        self.open_count = 0
        self.open_allowed = threading.Event()

    def open(self):
        if self.is_open:
            raise DeviceError("busy")
        self.is_open = True
        self.open_count += 1
        self.open_allowed.wait(TEST_TIMEOUT_S)
        return self

    def close(self):
        self.is_open = False


def test_device_is_closed_after_late_open_and_after_pipeline_error(monkeypatch):
    monkeypatch.setattr(supervisor_module, "_OPEN_TIMEOUT_S", 0.02)
    monkeypatch.setattr(supervisor_module, "_INITIAL_RETRY_DELAY_S", 0.005)
    monkeypatch.setattr(supervisor_module, "_MAX_RETRY_DELAY_S", 0.01)
    device = ExclusiveDevice()
    faults = []
    supervisor = SourceSupervisor(
        SourceSpec("device", "rf", "live", 1e6, device.open, is_device=True),
        create_pipeline=Mock(side_effect=RecordingError("wrong sample rate")),
        on_result=Mock(),
        on_fault=faults.append,
    )
    supervisor.prepare(Mock())
    supervisor.start()
    try:
        wait_until(lambda: supervisor.state == "absent")
        device.open_allowed.set()
        wait_until(lambda: device.open_count >= 3)
    finally:
        supervisor.stop()
    assert faults == []
