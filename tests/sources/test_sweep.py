import random
from collections import Counter
from itertools import groupby, islice
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from dronewatch.config.fields import BANDS
from dronewatch.messages import RadioSignal
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.results import Detection, EpochResult
from dronewatch.rf.detectors.registry import list_dwell_requirements
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.driver import SimulatedTuner
from dronewatch.sources.base import DwellRequirement
from dronewatch.sources.sweep import (
    SWEEP_HOLD_TIME_S,
    SweepSource,
    apply_feedback,
    get_hold_time_s,
    merge_ranges,
    plan_steps,
)
from dronewatch.sources.tuner import ReadResult, TuneResult
from dronewatch.training.trials import generate_new_alerts

SAMPLE_RATE = 2.4e6
SETTLE_S = 0.005
BLOCK_SIZE = 1 << 16


class MarkingTuner:
    """Each sample's value is the frequency at its capture. A retune takes effect after 4 ms."""

    name = "marking"
    dtype = np.dtype(np.float32)

    def __init__(self, sample_rate=SAMPLE_RATE):
        self.sample_rate = sample_rate
        self._previous_hz = 0
        self._center_hz = 0
        self._stale_count = 0

    def tune(self, center_hz):
        self._previous_hz = self._center_hz
        self._center_hz = center_hz
        self._stale_count = round(0.004 * self.sample_rate)
        return TuneResult(center_hz)

    def read(self, sample_count):
        sample_count = min(sample_count, self._stale_count or 50_000)
        mark_hz = self._previous_hz if self._stale_count else self._center_hz
        self._stale_count = max(0, self._stale_count - sample_count)
        return ReadResult(np.broadcast_to(np.float32(mark_hz), (sample_count, 2)))

    def close(self):
        pass


def create_sweep(**options):
    return SweepSource(
        MarkingTuner(), [BANDS["915MHz"]], settle_s=SETTLE_S, dwell_requirements=list_dwell_requirements(), **options
    )


def report_detections(sweep, end_s, center_hz, transmitter_ids):
    signal = RadioSignal(center_hz=center_hz, bandwidth_hz=2e5, snr_db=9)
    detections = [
        Detection("x", "aircraft", ("rf",), 1.0, "", end_s, signal, transmitter_id=transmitter_id)
        for transmitter_id in transmitter_ids
    ]
    apply_feedback(sweep, EpochResult(end_s, detections, center_hz=center_hz), detections)


def measure_time_per_step(send_feedback):
    """Return the seconds delivered at each step. `send_feedback(sweep, center_hz, end_s)` runs after each block."""
    sweep = create_sweep()
    durations_s = Counter()
    for block in islice(sweep.read_blocks(BLOCK_SIZE), 8000):
        durations_s[block.segment.center_hz] += len(block.samples) / SAMPLE_RATE
        end_s = durations_s.total() + sweep.counts["samples_while_settling"] / SAMPLE_RATE
        send_feedback(sweep, block.segment.center_hz, end_s)
    assert set(durations_s) == set(sweep.tunings_hz)
    return [durations_s[center_hz] for center_hz in sweep.tunings_hz]


def test_overlapping_and_touching_ranges_are_merged():
    assert merge_ranges([(8, 9), (1, 4), (2, 3), (4, 6)]) == [(1, 6), (8, 9)]


@pytest.mark.parametrize("sample_rate", [2.4e6, 20e6])
@pytest.mark.parametrize("band_name", BANDS)
def test_steps_cover_preset_within_usable_bandwidth(band_name, sample_rate):
    centers_hz = np.array([step.center_hz for step in plan_steps([BANDS[band_name]], sample_rate)])
    distances_hz = np.abs(np.linspace(*BANDS[band_name], 5000)[:, None] - centers_hz)
    assert distances_hz.min(axis=1).max() < 0.43 * sample_rate


@pytest.mark.parametrize(
    ("band", "sample_rate", "expected_long_steps_hz", "added_step_count"),
    [
        pytest.param(BANDS["2.4GHz"], 20e6, [2437e6], 1, id="no step holds the channel"),
        pytest.param(BANDS["2.4GHz"], 40e6, [2439.5e6], 0, id="a step holds it"),
        pytest.param(BANDS["2.4GHz"], 10e6, [], 0, id="the sample rate is too low"),
        pytest.param((2440e6, 2484e6), 20e6, [], 0, id="the band excludes a part of it"),
    ],
)
def test_one_step_holds_a_required_channel_whole(band, sample_rate, expected_long_steps_hz, added_step_count):
    requirement = DwellRequirement((2428.7e6, 2445.3e6), min_dwell_s=0.9, needs_whole_band=True)
    steps = plan_steps([band], sample_rate, [requirement])
    assert [step.center_hz for step in steps if step.dwell_s == 0.9] == expected_long_steps_hz
    assert len(steps) == len(plan_steps([band], sample_rate)) + added_step_count
    assert steps == sorted(steps, key=lambda step: step.center_hz)


@pytest.mark.parametrize(
    ("band", "expected_dwells_s"),
    [
        ((115e6, 115e6), [0.25, 0.5, 0.25, 0.25]),
        ((120e6, 120e6), [0.25, 0.5, 0.5, 0.25]),
        ((0, 112e6), [0.5, 0.5, 0.25, 0.25]),
        ((141e6, 1e9), [0.25, 0.25, 0.25, 0.25]),
    ],
    ids=["channel", "channel on a boundary", "range", "outside"],
)
def test_dwell_requirement_applies_to_overlapping_steps(band, expected_dwells_s):
    steps = plan_steps([(100e6, 140e6)], 12e6, [DwellRequirement(band, 0.5), DwellRequirement((0, 1e12), 0.1)])
    assert [step.center_hz for step in steps] == [105e6, 115e6, 125e6, 135e6]
    assert [step.dwell_s for step in steps] == expected_dwells_s


def test_detectors_set_dwell_times_of_presets():
    requirements = list_dwell_requirements()
    assert {step.dwell_s for step in plan_steps([BANDS["915MHz"]], 2.4e6, requirements)} == {0.16}
    dwells_s = Counter(step.dwell_s for step in plan_steps([BANDS["5.8GHz"]], 5e6, requirements))
    assert dwells_s == {0.022: 70, 0.1: 3}  # DroneID has three channels in this band


@pytest.mark.parametrize("sample_rate", [20e6, 56e6, 100e6])
def test_short_dwell_requirement_is_never_rounded_down(sample_rate):
    requirements = [DwellRequirement((0, 1e12), 0.03)]
    sweep = SweepSource(MarkingTuner(sample_rate), [(1e9, 6e9)], settle_s=0, dwell_requirements=requirements)
    _, blocks = next(groupby(sweep.read_blocks(BLOCK_SIZE), lambda block: block.segment))
    assert sum(len(block.samples) for block in blocks) / sample_rate >= 0.03


def test_settling_samples_are_discarded_and_counted_in_source_time():
    sweep = create_sweep()
    segment_lengths = Counter()
    for block in islice(sweep.read_blocks(BLOCK_SIZE), 300):
        assert (block.samples == np.float32(block.segment.center_hz)).all()
        segment_lengths[block.segment] += len(block.samples)
    starts_s = [segment.start_s for segment in segment_lengths]
    durations_s = np.array(list(segment_lengths.values())) / SAMPLE_RATE
    np.testing.assert_allclose(np.diff(starts_s), durations_s[:-1] + SETTLE_S)
    assert sweep.counts["samples_while_settling"] == 12_000 * len(segment_lengths)


def test_needs_dwell_extends_one_step_without_starving_others():
    def send_feedback(sweep, center_hz, end_s):
        result = EpochResult(end_s, center_hz=center_hz, needs_dwell=center_hz == sweep.tunings_hz[0])
        apply_feedback(sweep, result, [])

    first_s, *others_s = measure_time_per_step(send_feedback)
    assert 2 * max(others_s) < first_s < sum(others_s)


def test_stale_link_is_revisited_until_hold_time_ends():
    def send_feedback(sweep, center_hz, end_s):
        if center_hz == sweep.tunings_hz[0] and end_s < 3:
            report_detections(sweep, end_s, center_hz, [None])

    first_s, *others_s = measure_time_per_step(send_feedback)
    assert 4 < first_s - max(others_s) < 20


def test_each_cycle_is_seeded_shuffle_of_all_steps():
    sweep = create_sweep(seed=7)
    rng = random.Random(7)
    cycles = [rng.sample(sweep.tunings_hz, len(sweep.steps)) for _ in range(3)]
    expected_hz = [center_hz for center_hz, _ in groupby(np.concatenate(cycles))]
    visits = groupby(block.segment.center_hz for block in sweep.read_blocks(BLOCK_SIZE))
    assert [center_hz for center_hz, _ in islice(visits, len(expected_hz))] == expected_hz


def test_link_table_is_bounded_and_keeps_link_at_other_step():
    sweep = create_sweep()
    flooded_hz, other_hz = sweep.tunings_hz[:2]
    report_detections(sweep, 0.0, flooded_hz, map(str, range(5000)))
    report_detections(sweep, 0.1, other_hz, ["genuine"])
    assert len(sweep._links) < 300
    assert {last.center_hz for last in sweep._links.values()} == {flooded_hz, other_hz}


def test_revisit_times_expire_with_their_links():
    sweep = create_sweep()
    for block in sweep.read_blocks(BLOCK_SIZE):
        start_s = block.segment.start_s
        if start_s > 200:
            break
        report_detections(sweep, start_s, sweep.tunings_hz[0], [str(start_s // 10)])
    assert sweep.counts["returns_to_alerts"] > 10
    assert len(sweep._revisit_ends_s) <= 4  # a new serial every 10 s, each held for 30 s


@pytest.mark.parametrize(("tunings_hz", "expected_s"), [([], 10), ([915e6], 10), ([905e6, 915e6], 30)])
def test_hold_time_is_longer_with_several_tunings(tunings_hz, expected_s):
    assert get_hold_time_s(SimpleNamespace(tunings_hz=tunings_hz)) == expected_s


def test_feedback_reaches_only_adaptive_sources():
    result = EpochResult(1.0, needs_dwell=True)
    adaptive_source = SimpleNamespace(apply_feedback=Mock())
    for source in (SimpleNamespace(), adaptive_source):
        apply_feedback(source, result, [])
    adaptive_source.apply_feedback.assert_called_once_with(result, [])


@pytest.mark.parametrize(
    ("signal_name", "center_hz", "band_names", "sample_rate", "duration_s"),
    [
        ("analog-video", 5917e6, ("2.4GHz", "5.8GHz"), 20e6, 2),
        ("ocusync-video-40", 5790e6, ("2.4GHz", "5.8GHz"), 20e6, 5),
        ("frsky-d16", 2440e6, ("2.4GHz", "5.8GHz"), 20e6, 5),
        ("crossfire", 915e6, ("915MHz",), 2.4e6, 100),
        ("expresslrs-900-50", 868e6, ("868MHz",), 2.4e6, 100),
    ],
)
def test_swept_link_gives_exactly_one_alert(request, signal_name, center_hz, band_names, sample_rate, duration_s):
    if duration_s > SWEEP_HOLD_TIME_S:  # these cases test the revisits, and the others also test the weak detectors
        request.getfixturevalue("without_weak_detectors")
    scene = make_scene(
        [(signal_name, 10)], center_hz=center_hz, sample_rate=sample_rate, duration_s=duration_s + 1, seed=2027
    )
    bands = [BANDS[name] for name in band_names]
    sweep = SweepSource(SimulatedTuner(scene), bands, settle_s=SETTLE_S, dwell_requirements=list_dwell_requirements())
    (alert,) = generate_new_alerts(sweep, ModelRegistry(), until_s=duration_s)
    assert alert.label == scene.transmitters[0].label
    assert alert.offset_s < 10
