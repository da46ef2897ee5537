"""The decision whether the packets of one modulation and chirp direction are a link, and of which mode.

A link's packets are on the time grid of one mode, and hop. That is shown by two hops with several packets each, or by
so many single packets that no random traffic would put them on the grid. Single packets must also have the mode's
duration, because the telemetry of one link can have the timing of another.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.rf.detectors.weak_lora.modes import MAX_CLOCK_ERROR, LoraMode
from dronewatch.rf.detectors.weak_lora.payload import choose_mode_by_duration
from dronewatch.rf.detectors.weak_lora.preamble import MAX_SHIFT_SYMBOLS
from dronewatch.rf.detectors.weak_lora.scan import MAX_PREDICTED_SLOTS, LoraPacket, has_predicted_packets

MEMORY_S = 8.0  # the slowest modes visit a 2.4 MHz passband about once a second
# Upper bounds on the independent hypotheses, which tools/evaluate_lora_noise.py checks: those of one modulation and
# direction for each input sample, those of one predicted packet, and the modes times their directions.
HYPOTHESES_PER_SAMPLE = 100
HYPOTHESES_PER_PREDICTION = 6000
_MODE_HYPOTHESIS_COUNT = 32
# LoRaWAN and Meshtastic use this spreading factor and higher ones. Below it, a symbol has so little energy that the
# end of a preamble is often measured a symbol early or late.
_MIN_EVERYDAY_SPREADING_FACTOR = 7
# The probability that packets at random times are on a grid. Busy LoRaWAN is tested about 10,000 times an hour.
_MAX_EVERYDAY_CHANCE_PROBABILITY = 1e-8
_MAX_CHANCE_PROBABILITY = 1e-5
_MIN_CHANNEL_COUNT = 2
_MIN_SINGLE_PACKETS = 5
# Telemetry in every second slot leaves pairs at twice the interval. A slower mode seldom shows only so many pairs.
_MIN_ALTERNATE_SLOT_PAIRS = 4
_MIN_PROFILE_COUNT = 2
# The replies of mLRS are half of its packets. A mode that explains fewer matches a subset of a faster transmitter.
_MIN_EXPLAINED_FRACTION = 0.4
_RIVAL_COUNT_RATIO = 0.8  # a mode that explains this fraction of the best mode's packets competes by its duration
# In bandwidths. One channel's measured centres are within the first, and adjacent channels' are beyond the second.
_SAME_CHANNEL_DISTANCE = 1 / 3
_DISTINCT_CHANNEL_DISTANCE = 0.75
# A transmitter that stays on its channel for longer than a hop, in this fraction of the hops, is of another mode.
_MAX_OVERSTAY_FRACTION = 0.25
# The delimiter's mean statistic is -0.7 on noise, with a deviation of 1 for one packet, and 2 for SF6 at -12 dB.
# Each is limited, so that one genuine packet does not validate several false ones.
_MIN_DELIMITER_STATISTIC = 0.5
_MAX_DELIMITER_STATISTIC = 6.0
_ANCHOR_COUNT = 4  # the newest packets, each of which is tried as a point of the grid


class Train(NamedTuple):
    mode: LoraMode
    packets: Sequence[LoraPacket]  # in order of time
    channel_count: int
    false_alarms_per_hour: float  # the expected number of trains in noise that are at least as significant


def find_train(
    packets: Sequence[LoraPacket], modes: Sequence[LoraMode], profiles: Mapping[float, Array], sample_rate: float
) -> Train | None:
    """Return the train of one of `modes` among `packets`, which are in order of time.

    `profiles` are the measured payloads, by `preamble_end_s`.
    """
    modulation = packets[0].modulation
    trains = [train for mode in modes if (train := _find_paired_train(packets, mode, sample_rate))]
    if trains:
        trains = [train for train in trains if all(_excludes_mode(train, mode) for mode in modes)]
        return max(trains, key=lambda train: (len(train.packets), train.mode.interval_s), default=None)
    if len(packets) < _MIN_SINGLE_PACKETS or has_predicted_packets(packets):
        return None
    trains = [train for mode in modes if (train := _find_single_train(packets, mode, sample_rate))]
    if not trains:
        return None
    longest = max(trains, key=lambda train: len(train.packets))
    measured = [profiles[packet.preamble_end_s] for packet in longest.packets if packet.preamble_end_s in profiles]
    if len(measured) < _MIN_PROFILE_COUNT:
        return None
    rivals = [
        mode
        for mode in (*modes, *modulation.unspecified_modes)
        if len(_fit_hop_grid(longest.packets, mode)[0]) >= _RIVAL_COUNT_RATIO * len(longest.packets)
    ]
    best_mode = choose_mode_by_duration(modulation, rivals or [longest.mode], measured)
    return next((train for train in trains if train.mode is best_mode), None)


def _find_paired_train(packets: Sequence[LoraPacket], mode: LoraMode, sample_rate: float) -> Train | None:
    if mode.packets_per_hop == 1 or not any(packet.is_predicted for packet in packets):
        return None
    # The hops' pairs carry the evidence, so the end of a preamble may be a symbol off.
    tolerance_s = mode.jitter_s + (1 + MAX_SHIFT_SYMBOLS) * packets[0].modulation.symbol_s
    members, grid_probability = _fit_grid(packets, mode.interval_s, tolerance_s, allows_masked_ends=True)
    distances = _get_same_channel_distances(members, mode)
    is_paired = ((distances > 0) & (distances <= min(MAX_PREDICTED_SLOTS, mode.packets_per_hop - 1))).any(axis=1)
    paired = [members[index] for index in np.flatnonzero(is_paired)]
    if _count_channels(paired) < _MIN_CHANNEL_COUNT or not has_predicted_packets(members):
        return None
    return _validate_train(members, len(packets), mode, grid_probability, sample_rate)


def _excludes_mode(train: Train, other: LoraMode) -> bool:
    """Return whether the hops of `train` rule out `other`, if one mode's interval is a multiple of the other's."""
    mode = train.mode
    ratio = max(mode.interval_s, other.interval_s) / min(mode.interval_s, other.interval_s)
    multiple = round(ratio)
    if other.packets_per_hop == 1 or multiple == 1 or not math.isclose(ratio, multiple, rel_tol=MAX_CLOCK_ERROR):
        return True
    distances = _get_same_channel_distances(train.packets, mode)
    distances = distances[(distances > 0) & (distances < mode.packets_per_hop)]
    if other.interval_s < mode.interval_s:
        return bool((distances * multiple >= other.packets_per_hop).any())  # longer than a hop of `other`
    return bool((distances % multiple).any()) or len(distances) >= _MIN_ALTERNATE_SLOT_PAIRS


def _find_single_train(packets: Sequence[LoraPacket], mode: LoraMode, sample_rate: float) -> Train | None:
    members, grid_probability = _fit_hop_grid(packets, mode)
    if len(members) < _MIN_SINGLE_PACKETS or _count_channels(members) < _MIN_CHANNEL_COUNT:
        return None
    # One packet fixes the grid's phase and a second its clock error. Each other is on it by chance.
    slot_probability = 2 * _get_single_tolerance_s(mode, packets) / (mode.interval_s * mode.packets_per_hop)
    subset_count = math.comb(len(packets) - 1, len(members) - 1)
    is_everyday = packets[0].modulation.spreading_factor >= _MIN_EVERYDAY_SPREADING_FACTOR
    max_probability = _MAX_EVERYDAY_CHANCE_PROBABILITY if is_everyday else _MAX_CHANCE_PROBABILITY
    if subset_count * grid_probability * slot_probability ** (len(members) - 2) > max_probability:
        return None
    return _validate_train(members, len(packets), mode, grid_probability, sample_rate)


def _fit_hop_grid(packets: Sequence[LoraPacket], mode: LoraMode) -> tuple[list[LoraPacket], float]:
    return _fit_grid(packets, mode.interval_s * mode.packets_per_hop, _get_single_tolerance_s(mode, packets))


def _get_single_tolerance_s(mode: LoraMode, packets: Sequence[LoraPacket]) -> float:
    modulation = packets[0].modulation
    slip_count = int(modulation.spreading_factor < _MIN_EVERYDAY_SPREADING_FACTOR)
    return mode.jitter_s + (slip_count + MAX_SHIFT_SYMBOLS) * modulation.symbol_s


def _fit_grid(
    packets: Sequence[LoraPacket], period_s: float, tolerance_s: float, *, allows_masked_ends: bool = False
) -> tuple[list[LoraPacket], float]:
    """Return the most packets that are on one grid through a recent packet, for any clock error.

    Also return the probability that a second packet at a random time is on any such grid.
    """
    times_s = np.array([packet.preamble_end_s for packet in packets])
    max_drift_s = MAX_CLOCK_ERROR * (times_s[-1] - times_s[0])
    step_count = math.ceil(max_drift_s / tolerance_s)
    periods_s = period_s * (1 + MAX_CLOCK_ERROR * np.arange(-step_count, step_count + 1) / max(1, step_count))
    anchors_s = [packet.preamble_end_s for packet in packets if not packet.has_masked_end][-_ANCHOR_COUNT:]
    slots = (times_s - np.array(anchors_s or times_s[-1:])[:, None, None]) / periods_s[:, None]
    modulation = packets[0].modulation
    masked_error_s = allows_masked_ends * modulation.max_preamble_symbols / 2 * modulation.symbol_s
    tolerances_s = tolerance_s + masked_error_s * np.array([packet.has_masked_end for packet in packets])
    is_on_grid = (np.abs(slots - np.round(slots)) * period_s <= tolerances_s).reshape(-1, len(packets))
    member_indices = is_on_grid[is_on_grid.sum(axis=1).argmax()].nonzero()[0]
    return [packets[index] for index in member_indices], min(1.0, 2 * (tolerance_s + max_drift_s) / period_s)


def _get_same_channel_distances(members: Sequence[LoraPacket], mode: LoraMode) -> Array:
    """Return the slots by which each packet follows each other one, shape (n, n), or -1 if their channels differ."""
    times_s, centers_hz = np.array([(packet.preamble_end_s, packet.center_hz) for packet in members]).T
    max_distance_hz = _SAME_CHANNEL_DISTANCE * members[0].modulation.bandwidth_hz
    is_same_channel = np.abs(centers_hz[:, None] - centers_hz) < max_distance_hz
    return np.where(is_same_channel, np.round((times_s[:, None] - times_s) / mode.interval_s), -1)


def _count_channels(packets: Sequence[LoraPacket]) -> int:
    channel_count = 0
    min_center_hz = -math.inf
    for packet in sorted(packets, key=lambda packet: packet.center_hz):
        if packet.center_hz >= min_center_hz:
            channel_count += 1
            min_center_hz = packet.center_hz + _DISTINCT_CHANNEL_DISTANCE * packet.modulation.bandwidth_hz
    return channel_count


def _validate_train(
    members: Sequence[LoraPacket], packet_count: int, mode: LoraMode, grid_probability: float, sample_rate: float
) -> Train | None:
    """Apply the tests that look-alikes fail, and compute the significance against noise."""
    distances = _get_same_channel_distances(members, mode)
    follower_count = int(((distances > 0) & (distances < mode.packets_per_hop)).any(axis=1).sum())
    hop_count = len(members) - follower_count
    overstay_count = (distances == mode.packets_per_hop).any(axis=1).sum() / mode.packets_per_hop
    delimiter_statistic = np.mean([min(packet.delimiter_statistic, _MAX_DELIMITER_STATISTIC) for packet in members])
    if (
        len(members) < _MIN_EXPLAINED_FRACTION * packet_count
        or overstay_count > _MAX_OVERSTAY_FRACTION * hop_count
        or delimiter_statistic < _MIN_DELIMITER_STATISTIC
    ):
        return None
    hypotheses_per_s = HYPOTHESES_PER_SAMPLE * sample_rate
    log_hypothesis_count = (
        math.log(_MODE_HYPOTHESIS_COUNT * hypotheses_per_s * 3600)
        + (hop_count - 1) * math.log(hypotheses_per_s * MEMORY_S * grid_probability)
        + follower_count * math.log(HYPOTHESES_PER_PREDICTION * MAX_PREDICTED_SLOTS)
    )
    log_tail = compute_log_gamma_tail(len(members), sum(packet.statistic for packet in members))
    return Train(mode, members, _count_channels(members), math.exp(min(log_hypothesis_count + log_tail, 100.0)))


def compute_log_gamma_tail(term_count: int, total: float) -> float:
    """Return the log probability that the sum of `term_count` exponential variables of mean 1 exceeds `total`."""
    log_terms = [order * math.log(total) - math.lgamma(order + 1) for order in range(term_count)]
    return float(np.logaddexp.reduce(log_terms)) - total
