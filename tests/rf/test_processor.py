from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from dronewatch.dsp.sample_formats import from_complex
from dronewatch.inference.family_model import FamilyModel
from dronewatch.node.executors import InlineExecutor
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.warm_up import warm_up_source
from dronewatch.results import Detection
from dronewatch.rf import processor as processor_module
from dronewatch.rf.burst_features import FEATURE_SPEC
from dronewatch.rf.detectors.base import Detector, DetectorSpec, EpochPlan, RfModels
from dronewatch.rf.processor import IqProcessor
from dronewatch.sim.catalogue import make_scene
from dronewatch.sim.interferers import create_wifi_transmitters
from dronewatch.sim.receiver import ReceiverModel
from dronewatch.sim.scene import SceneSource
from dronewatch.sim.scene_context import SceneContext
from dronewatch.sim.single_carrier import create_lora_waveform
from dronewatch.sources.base import MIN_SAMPLE_RATE, CaptureSegment, SampleBlock, SourceSpec
from support import make_noise, replay_labels, replay_source, write_sigmf


class StubDetector(Detector):
    """Reports one detection from each of its methods, labelled with its name and the method."""

    def __init__(self, name, *, job_offset_s=0.0, burst_score=0.0, needs_dwell=False):
        self._name = name
        self._job_offset_s = job_offset_s
        self._burst_score = burst_score
        self._needs_dwell = needs_dwell

    def _make_detections(self, stage, offset_s=0.0):
        return [Detection(f"{self._name} {stage}", "aircraft", ("rf",), 0.9, "test", offset_s)]

    def plan_epoch(self, epoch):
        return EpochPlan(
            jobs=[lambda: self._make_detections("job", self._job_offset_s)],
            detections=self._make_detections("plan"),
            burst_scores=np.full(len(epoch.bursts), self._burst_score),
            needs_dwell=self._needs_dwell,
        )

    def apply_classifications(self, bursts):
        return self._make_detections("classification")

    def flush_detections(self, end_s):
        return self._make_detections("flush")


@pytest.fixture
def process_one_burst(monkeypatch):
    """A function that runs the given detectors on one epoch with one burst, and returns all the results."""

    def process_one_burst(*detectors):
        specs = [DetectorSpec(lambda _, detector=detector: detector, lambda _: ()) for detector in detectors]
        monkeypatch.setattr(processor_module, "load_detector_specs", lambda: specs)
        source = SimpleNamespace(sample_rate=2.4e6, dtype=np.dtype("f4"))
        with ThreadPoolExecutor(1) as executor:
            processor = IqProcessor(source, RfModels(FamilyModel(FEATURE_SPEC), (), ()), executor)
            iq = make_noise(processor.epoch_samples)
            iq[10_000:15_000] += 3 * np.exp(1j * np.arange(5_000))
            block = SampleBlock(from_complex(iq, source.dtype), CaptureSegment(0.0, 915e6))
            return [*processor.process_block(block), *processor.flush_results(is_final=True)]

    return process_one_burst


def test_detections_are_ordered_by_stage_and_then_by_detector(process_one_burst):
    first, last = process_one_burst(StubDetector("a", job_offset_s=0.02), StubDetector("b", job_offset_s=0.01))
    first_labels = [detection.label for detection in first.detections]
    assert first_labels == ["b job", "a job", "a classification", "b classification", "a plan", "b plan"]
    last_labels = [detection.label for detection in last.detections]
    assert last_labels == ["b job", "a job", "a plan", "b plan", "a flush", "b flush"]


def test_result_combines_scores_and_dwell_requests_of_all_detectors(process_one_burst):
    result, _ = process_one_burst(
        StubDetector("a", burst_score=0.25),
        StubDetector("b", burst_score=0.75, needs_dwell=True),
        StubDetector("c", burst_score=0.5),
    )
    assert result.score == 0.75
    assert result.needs_dwell


def test_new_emitter_is_classified_on_busy_wifi_channel():
    context = SceneContext(np.random.default_rng(3), 1.5, 2437e6, 20e6)
    waveform = create_lora_waveform(812.5e3, 7, 6e-3)
    late_transmitter = context.create_transmitter("late", waveform, np.array([1.4]), 2446.2e6, snr_db=20)
    transmitters = [*create_wifi_transmitters(context, 12, airtime=0.7), late_transmitter]
    scene = SceneSource(transmitters, ReceiverModel(20e6), center_hz=2437e6, duration_s=1.5)
    families = [
        burst.family
        for burst in replay_source(scene, with_details=True)
        if abs(burst.center_hz - 2446.2e6) < 2e5 and burst.duration_s > 4e-3
    ]
    assert families == ["lora"]


@pytest.mark.parametrize(("is_overloaded", "expected_labels"), [(False, {"expresslrs"}), (True, set())])
def test_overload_omits_and_counts_the_search_under_the_noise(is_overloaded, expected_labels):
    scene = make_scene([("expresslrs-900-200", -7)], center_hz=866e6, sample_rate=2.4e6, duration_s=0.6, seed=1)
    processor = IqProcessor(scene, ModelRegistry().rf_models, InlineExecutor())
    blocks = list(scene.read_blocks(processor.epoch_samples))
    results = [result for block in blocks for result in processor.process_block(block, is_overloaded=is_overloaded)]
    results += processor.flush_results(is_final=True)
    assert {detection.label for result in results for detection in result.detections} == expected_labels
    assert processor.counts["weak_searches_shed"] == is_overloaded * len(blocks)


@pytest.mark.parametrize("sample_rate", [1.024e6, 2.41e6, 7.777e6, 19.99e6])
def test_detectors_run_at_an_irregular_sample_rate(tmp_path, sample_rate):
    path = write_sigmf(tmp_path / "noise", 0.03 * make_noise(round(0.06 * sample_rate)), sample_rate, 2444e6)
    assert replay_labels(path) == []


def test_warm_up_accepts_the_lowest_sample_rate():
    spec = SourceSpec("iq", "rf", "replay", MIN_SAMPLE_RATE, open_source=None, dtype=np.dtype(np.int8))
    assert warm_up_source(spec, ModelRegistry()) is None
