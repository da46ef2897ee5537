"""The link modes that can be identified by their energy alone, and the box filter that matches each."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from dronewatch.dsp.stft import FRAMES_PER_ROW, StftGeometry
from dronewatch.rf.detectors.links.bluetooth_rejection import SLOT_S
from dronewatch.rf.detectors.links.definition import LinkDefinition, LinkMode
from dronewatch.rf.detectors.links.mode_variants import ModeVariant, list_mode_variants

_TARGET_CELL_S = 100e-6  # a quarter of the shortest packet
_MIN_PACKET_ROWS = 2.5  # a shorter packet's duration cannot be measured
_MIN_PASSBAND_WIDTHS = 4  # the passband must show three channels
# A wider range of intervals is not an exact figure, and a longer hop gives too few packets in a block.
_MAX_INTERVAL_RATIO = 1.02
_MAX_HOP_PERIOD_MS = 25
_USB_POLLING_INTERVALS_MS = (1, 2, 4, 8)
# A transmitter does not retune between two packets that are less than this gap apart.
_MIN_RETUNING_GAP_MS = 0.4
# The correlation of the noise power in Hann bins that are one and two apart.
_BIN_CORRELATIONS = (4 / 9, 1 / 36)
# A peak must reach this fraction of the height of a link at _DESIGN_SNR, within these limits in standard deviations.
# At the lower limit, noise has a peak in about one slot of thirty.
_DESIGN_SNR = 10 ** (-5 / 10)
_THRESHOLD_FRACTION = 0.7
_THRESHOLD_LIMITS = (3.6, 5.0)
_STEPS_PER_PACKET = 6
# A peak is in a slot if it is within the smaller of these fractions of the packet duration and of the hop period.
_TOLERANCE_DURATION_FRACTION = 0.3
_TOLERANCE_PERIOD_FRACTION = 0.12


def count_pooled_rows(geometry: StftGeometry) -> int:
    """Return the number of spectrogram rows in a row of cells: a power of two, so that it divides an epoch."""
    return 1 << max(0, round(math.log2(_TARGET_CELL_S * geometry.sample_rate / geometry.row_samples)))


def list_searchable_modes(links: Iterable[LinkDefinition]) -> Iterator[ModeVariant]:
    """Yield the FSK hoppers whose timing is exact, and is not that of Bluetooth or of a USB input device."""
    for link in links:
        for mode in link.mode:
            if _is_searchable(mode):
                yield next(list_mode_variants(link.label, mode))


def _is_searchable(mode: LinkMode) -> bool:
    if mode.strict or mode.family[0] != "fsk" or not mode.bands or mode.several_packets_per_interval:
        return False
    if mode.interval_ms is None or mode.packets_per_hop is None:
        return False
    if mode.packets_per_hop > (1 if mode.second_packet_ms else 2):  # a template has at most two packets
        return False
    low_ms, high_ms = mode.interval_ms
    if high_ms > _MAX_INTERVAL_RATIO * low_ms or high_ms * mode.packets_per_hop > _MAX_HOP_PERIOD_MS:
        return False
    everyday_intervals_ms = [1e3 * SLOT_S * round(low_ms / (1e3 * SLOT_S))]
    if mode.packets_per_hop == 1:
        everyday_intervals_ms += _USB_POLLING_INTERVALS_MS
    return not any(low_ms <= interval_ms <= high_ms for interval_ms in everyday_intervals_ms)


def _get_typical_width_hz(mode: LinkMode) -> float:
    return math.sqrt(math.prod(mode.bandwidth))


def get_min_sample_rate(mode: LinkMode) -> float:
    return _MIN_PASSBAND_WIDTHS * _get_typical_width_hz(mode)


@dataclass(frozen=True, eq=False)
class HopTemplate:
    """One hop of a mode. Times are in rows of cells, and frequencies in bins."""

    variant: ModeVariant
    row_s: float
    bin_hz: float
    period_range: tuple[float, float]  # from one hop to the next
    box_rows: int
    box_bins: int
    delay_rows: int  # to a second packet on the same channel, or 0
    companion_rows: float  # to a second packet on another channel, or 0
    row_step: int
    tolerance_rows: float
    noise_deviation: float  # of the sum that `find_box_peaks` computes
    threshold: float  # in standard deviations

    @classmethod
    def from_variant(cls, variant: ModeVariant, geometry: StftGeometry) -> Self | None:
        """Return the template, or None if the sample rate is too low for the mode."""
        mode = variant.mode
        assert mode.interval_ms and mode.packets_per_hop
        pooled_rows = count_pooled_rows(geometry)
        row_ms = 1e3 * pooled_rows * geometry.row_samples / geometry.sample_rate
        duration_ms, width_hz = sum(mode.duration_ms) / 2, _get_typical_width_hz(mode)
        if duration_ms < _MIN_PACKET_ROWS * row_ms or geometry.sample_rate < get_min_sample_rate(mode):
            return None
        delay_ms = companion_ms = 0.0
        if mode.packets_per_hop == 2:
            delay_ms = float(np.mean(mode.interval_ms))
        elif mode.second_packet_ms and mode.second_packet_ms - duration_ms < _MIN_RETUNING_GAP_MS:
            delay_ms = mode.second_packet_ms
        elif mode.second_packet_ms:
            companion_ms = mode.second_packet_ms

        box_rows = round(duration_ms / row_ms)
        box_bins = max(2, round(width_hz / geometry.bin_hz))
        packet_count = 2 if delay_ms else 1
        frame_count = packet_count * box_rows * pooled_rows * FRAMES_PER_ROW
        bin_variance = box_bins + 2 * sum((box_bins - lag) * value for lag, value in enumerate(_BIN_CORRELATIONS, 1))
        relative_deviation = math.sqrt(bin_variance / frame_count) / box_bins
        expected_height = _DESIGN_SNR * min(1, width_hz / geometry.bin_hz / box_bins) / relative_deviation
        threshold = float(np.clip(_THRESHOLD_FRACTION * expected_height, *_THRESHOLD_LIMITS))
        min_period, max_period = (mode.packets_per_hop * interval_ms / row_ms for interval_ms in mode.interval_ms)
        return cls(
            variant,
            row_s=row_ms / 1e3,
            bin_hz=geometry.bin_hz,
            period_range=(min_period, max_period),
            box_rows=box_rows,
            box_bins=box_bins,
            delay_rows=round(delay_ms / row_ms),
            companion_rows=companion_ms / row_ms,
            row_step=max(1, box_rows // _STEPS_PER_PACKET),
            tolerance_rows=min(_TOLERANCE_DURATION_FRACTION * box_rows, _TOLERANCE_PERIOD_FRACTION * min_period),
            noise_deviation=2 * box_rows * box_bins * relative_deviation,  # a single packet is summed twice
            threshold=threshold
            + (threshold**2 - 1) * relative_deviation / 3,  # corrected for the skew of a sum of powers
        )

    @property
    def patch_margins(self) -> tuple[int, int]:
        """The rows and bins on each side of the box in a patch, which includes the previous and the next slot."""
        return math.ceil(self.period_range[1]) + self.box_rows, round(self.variant.mode.bandwidth[1] / self.bin_hz) + 2

    def is_in_passband(self, center_hz: float, sample_rate: float) -> bool:
        half_width_hz = sample_rate / 2
        return any(low - half_width_hz < center_hz < high + half_width_hz for low, high in self.variant.usual_bands)
