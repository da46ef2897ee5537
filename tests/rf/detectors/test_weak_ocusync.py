"""The detector of OcuSync video under the noise, on links and on signals that have only a part of their structure."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.pipeline import run_synchronously
from dronewatch.node.processors import ProcessorSettings
from dronewatch.rf.detectors import registry
from dronewatch.rf.detectors.ocusync import detector as burst_detector
from dronewatch.rf.detectors.ocusync.prefixes import PrefixTiming
from dronewatch.rf.detectors.weak_ocusync.detector import SPEC, compute_chance_probability
from dronewatch.rf.detectors.weak_ocusync.symbols import demodulate_symbols
from dronewatch.sim.catalogue import SIGNALS
from dronewatch.sim.ofdm import draw_qam_symbols, modulate_grid
from dronewatch.sim.waveform import Waveform
from dronewatch.sources.base import CaptureSegment, SampleBlock
from evaluate_weak_links import list_alerts
from evaluate_weak_ocusync import CENTER_HZ, create_scene, measure_noise_tails
from support import make_noise, needs_data
from weak_link_scenes import create_scene as create_link_scene

SEED = 1001


def make_layout_scene(layout, *, length=601, root=77, center_hz=CENTER_HZ, hops_hz=(0,), duration_s=0.2):
    """Return 15 kHz bursts at -5 dB every 2 ms, with one letter of `layout` for each symbol.

    Z is a Zadoff-Chu sequence of `length`, H is the same on one comb, D is data, and - is empty.
    """
    carrier_count = length | 1

    def generate_samples(rng):
        grid = draw_qam_symbols(rng, (len(layout), carrier_count), bits_per_symbol=4)
        letters = np.array(list(layout))
        indices = np.arange(carrier_count)
        grid[np.isin(letters, ["Z", "H"])] = np.exp(-1j * np.pi * root * indices * (indices + 1) / length)
        grid[letters == "H"] *= 2**0.5 * (indices % 2)
        grid[letters == "-"] = 0
        return modulate_grid(grid, 1024, [80 if index % 7 == 0 else 72 for index in range(len(layout))])

    def create_transmitters(context, snr_db):
        waveform = Waveform("ocusync", 15e3 * carrier_count, len(layout) / 14e3, 15.36e6, generate_samples)
        starts_s = context.draw_periodic_times(2e-3)
        centers_hz = center_hz + np.resize(hops_hz, len(starts_s))
        return [context.create_transmitter("dji_ocusync", waveform, starts_s, centers_hz, snr_db=snr_db, clock_ppm=0)]

    scene = create_scene(create_transmitters, -5, seed=SEED, duration_s=duration_s, sample_rate=10e6)
    scene.center_hz = center_hz
    return scene


def list_results(source, monkeypatch):
    monkeypatch.setattr(registry, "DETECTOR_MODULES", ["dronewatch.rf.detectors.weak_ocusync.detector"])
    return list(run_synchronously(source, ProcessorSettings(ModelRegistry())))


@pytest.mark.parametrize(
    ("name", "snr_db", "width_hz", "sequence_text"),
    [
        ("ocusync-o2-video", -5, 9e6, "a Zadoff-Chu sequence of length 601"),
        ("ocusync-o3-video", -8, 18e6, "two interleaved Zadoff-Chu sequences of length 601"),
        ("ocusync-o4-video", -8, 18e6, "a Zadoff-Chu sequence of length 601"),
        ("ocusync-o4plus-video", -7, 18e6, "a Zadoff-Chu sequence of length 1201"),
    ],
)
def test_each_generation_is_detected_and_measured(name, snr_db, width_hz, sequence_text):
    scene = create_scene(SIGNALS[name], snr_db, seed=SEED, duration_s=1.0)
    (alert,) = list_alerts(scene, [SPEC], stops_at_first=True)
    assert (alert.label, alert.kind, alert.level) == ("dji_ocusync", "aircraft", "confirmed")
    assert alert.rf.center_hz == pytest.approx(scene.transmitters[0].centers_hz[0], abs=1e6)
    assert alert.rf.bandwidth_hz == pytest.approx(width_hz, rel=0.12)
    assert alert.rf.snr_db == pytest.approx(snr_db, abs=1.5)
    assert "under the noise" in alert.reason
    assert sequence_text in alert.reason


@needs_data
@pytest.mark.parametrize(("aircraft", "condition", "snr_db"), [("air2s", "all", -4), ("air3s", "quiet", -7)])
def test_real_video_is_detected(aircraft, condition, snr_db):
    scene = create_link_scene(f"real-ocusync-{aircraft}", snr_db, condition, seed=SEED)
    assert [alert.label for alert in list_alerts(scene, [SPEC], stops_at_first=True)] == ["dji_ocusync"]


def test_half_of_a_link_in_the_passband_is_detected():
    scene = create_scene(SIGNALS["ocusync-o3-video"], -5, seed=SEED, duration_s=1.0)
    scene.center_hz = scene.transmitters[0].centers_hz[0] + 10e6
    (alert,) = list_alerts(scene, [SPEC], stops_at_first=True)
    assert alert.rf.center_hz == pytest.approx(scene.center_hz - 5.5e6, abs=1e6)


def test_spans_are_the_bursts(monkeypatch):
    scene = make_layout_scene("ZDDDDDDDDDDDDD")
    (detection,) = [detection for result in list_results(scene, monkeypatch) for detection in result.detections]
    starts_s = scene.transmitters[0].starts_s
    assert len(detection.spans) >= 13
    assert all(np.abs(starts_s - span.start_s).min() < 20e-6 for span in detection.spans)
    assert np.median([span.duration_s for span in detection.spans]) == pytest.approx(1e-3, rel=0.1)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        pytest.param("DDDZDDDDDDZDDD", {}, id="an uplink's reference positions"),
        pytest.param("DDZDDZDDZDDZD", {}, id="a sidelink's reference positions"),
        pytest.param("HDDDDDDDDDDDDD", {}, id="one comb"),
        pytest.param("Z------DDDDDDD", {}, id="no data after the reference"),
        pytest.param("ZDDDDDDDDDDDDD", {"root": 1}, id="a radar's linear chirp"),
        pytest.param("ZDDDDDDDDDDDDD", {"length": 599}, id="LTE's sequence length"),
        pytest.param("ZDDDDDDDDDDDDD", {"length": 293, "hops_hz": (-1.5e6, 1.5e6)}, id="a hopping control link"),
        pytest.param("ZDDDDDDDDDDDDD", {"center_hz": 3610e6}, id="outside DJI's bands"),
    ],
)
def test_a_part_of_the_structure_does_not_alert(layout, options):
    assert list_alerts(make_layout_scene(layout, **options), [SPEC]) == []


def test_evidence_accumulates_over_the_visits_of_a_sweep(monkeypatch):
    scene = create_scene(SIGNALS["ocusync-o2-video"], -4, seed=SEED, duration_s=0.4, sample_rate=10e6)

    def read_blocks(block_size):
        for index, first_sample in enumerate(range(0, scene.sample_count, block_size)):
            center_hz = (CENTER_HZ, 915e6)[index % 2]
            segment = CaptureSegment(first_sample / scene.sample_rate, center_hz)
            yield SampleBlock(scene.render_samples(first_sample, block_size, center_hz), segment)

    scene.read_blocks = read_blocks
    results = list_results(scene, monkeypatch)
    assert [detection.label for result in results for detection in result.detections] == ["dji_ocusync"]
    assert {result.center_hz for result in results if result.needs_dwell} == {CENTER_HZ}


@pytest.mark.parametrize("snrs_db", [(-5, 12), (12, -5)])
def test_a_link_that_fades_is_one_alert(snrs_db, monkeypatch):
    monkeypatch.setattr("dronewatch.rf.detectors.weak_ocusync.detector._PAUSE_S", 0.1)

    def create_transmitters(context, _):
        (link,) = SIGNALS["ocusync-o2-video"](context, 0)
        halves = (link.starts_s < 0.25, link.starts_s >= 0.25)
        arrays = ("starts_s", "centers_hz", "waveform_indices")
        return [
            replace(link, snr_db=snr_db, **{name: getattr(link, name)[is_in_half] for name in arrays})
            for snr_db, is_in_half in zip(snrs_db, halves, strict=True)
        ]

    reasons = []

    def create_recorder(context):
        def review_epoch(bursts, detections, end_s):
            reasons.extend(detection.reason for detection in detections)
            return original_review(bursts, detections, end_s)

        detector = SPEC.create_detector(context)
        original_review, detector.review_epoch = detector.review_epoch, review_epoch
        return detector

    scene = create_scene(create_transmitters, 0, seed=SEED, duration_s=0.6, sample_rate=10e6)
    alerts = list_alerts(scene, [burst_detector.SPEC, replace(SPEC, create_detector=create_recorder)])
    assert [alert.label for alert in alerts] == ["dji_ocusync"]
    assert {"under the noise" in reason for reason in reasons} == {True, False}


@pytest.mark.parametrize("sample_rate", [10e6, 20e6, 30.72e6])
def test_subcarriers_equal_a_direct_transform(sample_rate):
    iq = make_noise(round(4e-3 * sample_rate)).astype(np.complex64)
    grid = demodulate_symbols(iq.view(np.float32).reshape(-1, 2), sample_rate, PrefixTiming(0.0, 15e3, 20e-6, 1.0))
    length = round(sample_rate / 15e3)
    carrier_count = grid.carriers.shape[1]
    cycles = (np.arange(carrier_count) - carrier_count // 2 + 1 / (2 * np.pi)) * 15e3 / sample_rate
    symbol = iq[int(grid.start_s * sample_rate) :][:length]
    expected = np.exp(-2j * np.pi * np.outer(cycles, np.arange(length) - length // 2)) @ symbol
    # Each tile has its own gain.
    expected, actual = (values.reshape(-1, grid.tile_carriers) for values in (expected, grid.carriers[0]))
    correlations = np.abs((expected * actual.conj()).sum(axis=1))
    assert np.all(correlations > 0.998 * np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1))


def test_scores_on_noise_follow_their_model():
    observed_count, modelled_count = measure_noise_tails(SEED, 8)["A symbol's score exceeds 12"]
    assert 0.6 * modelled_count < observed_count < 1.1 * modelled_count


@pytest.mark.parametrize(("opening_count", "control_count"), [(13, 0), (25, 5), (400, 700)])
def test_chance_probability_is_binomial(opening_count, control_count):
    expected = binom.sf(opening_count - 1, opening_count + control_count, 0.25)
    assert compute_chance_probability(opening_count, control_count) == pytest.approx(expected, rel=1e-6, abs=0)
