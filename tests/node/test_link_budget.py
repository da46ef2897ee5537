"""The link budget, and the range estimate for a receiver."""

from types import SimpleNamespace

import pytest

from dronewatch.config.inputs import RfConfig
from dronewatch.node.link_budget import DEFAULT_NOISE_FIGURE, compute_link_range, format_distance
from dronewatch.node.link_sensitivities import LINK_SENSITIVITIES
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.node.range_estimate import describe_ranges, get_noise_figure

MODELS = ModelRegistry().rf_models


def list_range_lines(tunings_mhz, sample_rate, noise_figure=DEFAULT_NOISE_FIGURE):
    source = SimpleNamespace(sample_rate=sample_rate, tunings_hz=[1e6 * mhz for mhz in tunings_mhz])
    return [" ".join(line.split()) for line in describe_ranges(source, noise_figure, MODELS)]


def test_range_equals_hand_calculation():
    """20 dBm against -174 + 60 + 10 + 0 dBm allows 124 dB. Free space loses 100.2 dB in 1 km at 2.44 GHz."""
    link_range = compute_link_range("2.4GHz", width_hz=1e6, snr_db=0, noise_figure_db=10)
    assert link_range.free_space_m == pytest.approx(15_500, rel=0.01)
    assert link_range.near_ground_m == pytest.approx(621, rel=0.01)  # 10^((124 - 40.2) / 30)


@pytest.mark.parametrize(
    ("distance_m", "text"), [(87.4, "87 m"), (621, "620 m"), (998, "1 km"), (15_400, "15 km"), (3e5, "over 50 km")]
)
def test_distance_has_two_significant_digits(distance_m, text):
    assert format_distance(distance_m) == text


@pytest.mark.parametrize(
    ("table", "expected_db"),
    [
        ({"source": "rtl_tcp:localhost:1234"}, 12),
        ({"source": "soapy:serial=1,driver=plutosdr"}, 5),
        ({"source": "soapy:driver=hackrf", "gain": {"AMP": 0}}, 22),
        ({"source": "soapy:driver=hackrf", "gain": {"AMP": 14}}, 11),
        ({"source": "soapy:driver=other"}, 10),
        ({"source": "sim:wifi"}, 10),
    ],
)
def test_noise_figure_follows_driver(table, expected_db):
    assert get_noise_figure(RfConfig(**table, center_freq=915e6)).value_db == expected_db


def test_every_shipped_link_has_a_sensitivity():
    assert {link.label for link in MODELS.links} <= {link.label for link in LINK_SENSITIVITIES}


def test_estimate_lists_only_links_of_receivers_band():
    heading, _, *rows = list_range_lines([915], 2.4e6)
    assert heading.startswith("calculated, not measured")
    assert all(" 915MHz 100 mW " in row for row in rows)
    assert {row.split()[0] for row in rows} == {"expresslrs", "mlrs", "crossfire", "frsky", "sik"}


def test_estimate_omits_links_that_are_wider_than_passband():
    assert any(line.startswith("dji_droneid") for line in list_range_lines([2444.5], 20e6))
    assert not any(line.startswith("dji_droneid") for line in list_range_lines([2444.5], 2.4e6))


def test_estimate_uses_noise_figure():
    lines = list_range_lines([915], 2.4e6, DEFAULT_NOISE_FIGURE._replace(value_db=20))
    assert set(lines[2:]).isdisjoint(list_range_lines([915], 2.4e6))


def test_estimate_for_sweep_states_its_limit():
    assert "sweep" in list_range_lines([905, 907], 2.4e6)[-1]


@pytest.mark.parametrize("tunings_mhz", [[], [100]])
def test_receiver_without_listed_band_has_no_estimate(tunings_mhz):
    assert list_range_lines(tunings_mhz, 2.4e6) == []
