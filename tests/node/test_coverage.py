from types import SimpleNamespace

import pytest

from dronewatch.inference.custom_model import BurstBounds
from dronewatch.node.coverage import describe_coverage, is_any_signal_detectable
from dronewatch.node.model_registry import ModelRegistry

MODELS = ModelRegistry().rf_models


def make_receiver(tunings_mhz, sample_rate=20e6):
    return SimpleNamespace(sensor="rf", sample_rate=sample_rate, tunings_hz=[1e6 * mhz for mhz in tunings_mhz])


def test_partly_covered_band_lists_fraction_and_missing_ranges():
    detectable, undetectable = describe_coverage([make_receiver([2410, 5650])], MODELS)
    assert "analog_video (22% of 2.4GHz, 6% of 5.8GHz)" in detectable  # 20 of 89 MHz, and 20 of 310 MHz
    assert "analog_video (1.2GHz, 2395-2400 MHz, 2420-2484 MHz, 5.1GHz, 5.5GHz, 5660-5950 MHz)" in undetectable
    assert "dji_droneid (1 of 5 channels of 2.4GHz)" in detectable
    assert "dji_droneid (2399.5 MHz, 2429.5 MHz, 2444.5 MHz, 2459.5 MHz, 5.8GHz)" in undetectable


def test_hopping_link_has_no_missing_ranges_in_partly_covered_band():
    detectable, undetectable = describe_coverage([make_receiver([915], 2.4e6)], MODELS)
    assert "crossfire (9% of 915MHz)" in detectable  # 2.4 of 26 MHz
    assert "crossfire (868MHz)" in undetectable


def test_fully_covered_band_is_listed_by_name():
    detectable, undetectable = describe_coverage([make_receiver(range(5648, 5960, 17))], MODELS)
    assert "analog_video (5.8GHz)" in detectable
    assert "analog_video (1.2GHz, 2.4GHz, 5.1GHz, 5.5GHz)" in undetectable


@pytest.mark.parametrize(("center_mhz", "expected"), [(425, True), (5500, True), (750, False)])
def test_signal_is_detectable_in_any_part_of_its_bands(center_mhz, expected):
    assert is_any_signal_detectable(make_receiver([center_mhz], 2.4e6), MODELS) == expected


@pytest.mark.parametrize(("sample_rate", "expected"), [(1.5e6, True), (1.4e6, False)])
def test_video_coverage_requires_minimum_sample_rate_of_detector(sample_rate, expected):
    assert is_any_signal_detectable(make_receiver([1280], sample_rate), MODELS) == expected


def test_custom_waveform_class_is_detectable_at_any_tuning():
    settings = SimpleNamespace(burst_bounds={"toy": BurstBounds(width_hz=(1e5, 2e5), duration_s=(1e-3, 2e-3))})
    models = MODELS._replace(custom_models=[SimpleNamespace(rf_classifier=object(), settings=settings)])
    receiver = make_receiver([750], 2.4e6)
    detectable, _ = describe_coverage([receiver], models)
    assert detectable == ["toy (any band)", "unknown_link (any band)"]
    assert is_any_signal_detectable(receiver, models)


def test_narrow_receiver_covers_remote_id_on_bluetooth_only():
    """2437 MHz is the centre of Wi-Fi channel 6. The Bluetooth channels beside it are too near the passband's edges."""
    detectable, undetectable = describe_coverage([make_receiver([2426, 2437], 2.4e6)], MODELS)
    assert "remote_id (Bluetooth in 1 of 40 channels of 2.4GHz)" in detectable
    assert not [text for text in detectable if "Wi-Fi" in text]
    assert {"remote_id (other Bluetooth channels, Wi-Fi)", "wifi_drone (Wi-Fi)"} <= set(undetectable)


@pytest.mark.parametrize(("center_mhz", "is_covered"), [(5750, True), (5753, False)])
def test_wifi_channel_near_edge_of_passband_is_not_covered(center_mhz, is_covered):
    detectable, _ = describe_coverage([make_receiver([center_mhz])], MODELS)
    assert any(text.startswith("remote_id (Wi-Fi in 1 of ") for text in detectable) == is_covered
