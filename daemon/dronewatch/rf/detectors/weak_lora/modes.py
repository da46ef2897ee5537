"""The LoRa modes of the link definitions, grouped by their chirps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dronewatch.rf.detectors.links.definition import LinkDefinition, LinkMode
from dronewatch.rf.detectors.links.mode_variants import ModeVariant, list_mode_variants

# A packet starts with its preamble, two sync symbols and a delimiter of 2.25 reversed chirps.
SYNC_SYMBOLS = 2
PAYLOAD_DELAY_SYMBOLS = SYNC_SYMBOLS + 2.25  # from the end of the preamble
MAX_CLOCK_ERROR = 100e-6  # between the transmitter and the receiver


class LoraMode(NamedTuple):
    variant: ModeVariant
    interval_s: float
    duration_s: float
    packets_per_hop: int
    jitter_s: float


@dataclass(frozen=True, eq=False)
class Modulation:
    """A bandwidth and a spreading factor, and the modes that use them."""

    bandwidth_hz: float
    spreading_factor: int
    modes: Sequence[LoraMode]
    # LoRa modes of this width whose spreading factor is not defined. A packet may be theirs.
    unspecified_modes: Sequence[LoraMode]
    min_preamble_symbols: int
    max_preamble_symbols: int

    @property
    def chip_count(self) -> int:
        return 1 << self.spreading_factor

    @property
    def symbol_s(self) -> float:
        return self.chip_count / self.bandwidth_hz

    def is_possible_at(self, center_hz: float, sample_rate: float) -> bool:
        """Return whether the passband overlaps a band of one of the modes."""
        return any(mode_overlaps_band(mode, center_hz, sample_rate) for mode in self.modes)


def mode_overlaps_band(mode: LoraMode, center_hz: float, width_hz: float) -> bool:
    """Return whether `mode` is searched for anywhere in `width_hz` around `center_hz`."""
    bands = mode.variant.mode.bands
    return not bands or any(low_hz - width_hz / 2 <= center_hz <= high_hz + width_hz / 2 for low_hz, high_hz in bands)


def list_modulations(links: Sequence[LinkDefinition]) -> list[Modulation]:
    """Return the modulations of the modes that define `spreading_factor`."""
    modes_by_chirp: dict[tuple[float, int], list[LoraMode]] = defaultdict(list)
    unspecified_modes = []
    for link in links:
        for mode in link.mode:
            if "lora" not in mode.family or mode.interval_ms is None:
                continue
            lora_mode = _create_mode(link.label, mode, mode.interval_ms)
            if mode.chirp_bandwidth is None:
                unspecified_modes.append(lora_mode)
                continue
            for spreading_factor in mode.spreading_factor:
                modes_by_chirp[mode.chirp_bandwidth, spreading_factor].append(lora_mode)
    modulations = []
    for (bandwidth_hz, spreading_factor), modes in sorted(modes_by_chirp.items(), key=lambda item: item[0]):
        preamble_lengths = [mode.variant.mode.preamble_symbols for mode in modes]
        same_width_modes = [
            mode
            for mode in unspecified_modes
            if mode.variant.mode.bandwidth[0] <= bandwidth_hz <= mode.variant.mode.bandwidth[1]
        ]
        modulations.append(
            Modulation(
                bandwidth_hz, spreading_factor, modes, same_width_modes, min(preamble_lengths), max(preamble_lengths)
            )
        )
    return modulations


def _create_mode(label: str, mode: LinkMode, interval_ms: Sequence[float]) -> LoraMode:
    return LoraMode(
        variant=next(list_mode_variants(label, mode)),
        interval_s=sum(interval_ms) / 2e3,
        duration_s=sum(mode.duration_ms) / 2e3,
        packets_per_hop=mode.packets_per_hop or 1,
        jitter_s=mode.jitter_ms / 1e3,
    )
