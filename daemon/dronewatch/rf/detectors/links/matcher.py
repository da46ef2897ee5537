"""Match lists of bursts to link definitions. It needs no samples, so training also runs it on stored burst lists."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Records, jit_kernel
from dronewatch.inference.family_model import UNKNOWN_FAMILY
from dronewatch.results import BURST_MEASUREMENT_DTYPE, Detection
from dronewatch.rf.detectors.links import burst_history
from dronewatch.rf.detectors.links.bluetooth_rejection import (
    SLOT_S,
    has_bluetooth_timing,
    is_on_ble_channels,
    is_slow_connection,
)
from dronewatch.rf.detectors.links.burst_history import ENTRY_DTYPE, HISTORY_LENGTH, MODE_DTYPE, UNCLASSIFIED
from dronewatch.rf.detectors.links.definition import LinkDefinition, LinkMode
from dronewatch.rf.detectors.links.mode_variants import ModeVariant, VariantRank, list_mode_variants
from dronewatch.rf.detectors.links.pulse_trains import TRAIN_DTYPE, TRAINS_PER_MODE, update_trains
from dronewatch.rf.detectors.links.train_detections import PulseTrain, create_detections
from dronewatch.rf.detectors.links.train_subsets import (
    USB_FRAME_S,
    contradicts_hop_cycle,
    has_midpoint_bursts,
    has_sensor_slot_timing,
    is_subset_of_link,
    keeps_to_frame,
)
from dronewatch.rf.detectors.links.train_validation import CONFIRM_LOG_ODDS

# In each epoch, this many of an undecided train's newest bursts are requested for classification.
_REQUESTS_PER_TRAIN = 3
# A train is rejected once this many of its bursts are classified and too few match; sooner if none matches.
_MAX_CLASSIFIED_COUNT = 8
_MAX_CLASSIFIED_COUNT_WITHOUT_MATCH = 3
# A train needs this many bursts of its mode's first family.
_MIN_PRIMARY_COUNT = 2
# A train with this many bursts and channels needs none: it may consist wholly of the mode's other families.
_LARGE_TRAIN_BURST_COUNT = 24
_LARGE_TRAIN_CHANNEL_COUNT = 7
# After a detection, a mode is not searched for this long; for less if another of its trains is undecided.
_HOLDOFF_S = 1.0
_UNDECIDED_HOLDOFF_S = 0.1
# Variants of a higher rank are suspended for longer, so that the confirmed one is always renewed first.
_OUTRANKED_HOLDOFF_S = 5.0
# A strict mode, or any mode outside its usual bands, needs these log-odds and this many bursts. They make a match by
# chance about 10^4 times less likely than CONFIRM_LOG_ODDS does.
_STRICT_LOG_ODDS = 27.0
_STRICT_BURST_COUNT = 10
# It also needs its family in this fraction of all classified bursts. A cell's resource blocks are mostly noise.
_STRICT_MATCHING_FRACTION = 0.3
# Outside its usual bands, a link must also show this many channels.
_UNUSUAL_BAND_CHANNEL_COUNT = 3
# An LTE handset's control channel resembles FSK. It is sent on subframes, at the two edges of the cell's band.
_SUBFRAME_S = 1e-3
_SUBFRAME_TOLERANCE = 0.003
_CONTROL_CHANNEL_COUNT = 2
# A mode with this much jitter has wide gates, which a subset of a slotted meter network fits too.
_MIN_LOOSE_JITTER_MS = 1.0
_CORDLESS_FRAMES_S = np.array([10e-3])
# Input devices send on USB frames, and each Bluetooth device on every second slot.
_EVERYDAY_FRAMES_S = np.array([USB_FRAME_S, 2 * SLOT_S])


class MatchResult(NamedTuple):
    """The result for one list of bursts. The arrays have one element for each burst."""

    burst_ids: Array
    classify_mask: Array  # the bursts whose families are needed
    log_odds: Array  # the highest among the recent trains of the burst's modes
    detections: list[Detection]
    needs_dwell: bool  # a train is probable, but not yet confirmed


class _TrainState(Enum):
    CONFIRMED = auto()
    PROBABLE = auto()  # not decided, and some bursts have the mode's family
    UNDECIDED = auto()
    REJECTED = auto()


class _FamilyCounts(NamedTuple):
    """Counts of a train's bursts by their classification."""

    classified: int
    informative: int  # neither noise nor unknown
    matching: int  # of any of the mode's families
    wifi: int
    primary: int  # of the mode's first family


class _FamilyRequirement(NamedTuple):
    """The matching bursts that confirm a train, as a count and as a fraction of the informative bursts."""

    min_count: int
    min_fraction: float


_DEFAULT_REQUIREMENT = _FamilyRequirement(min_count=2, min_fraction=0.5)
# Without a repetition interval, the family is the main evidence.
_APERIODIC_REQUIREMENT = _FamilyRequirement(min_count=6, min_fraction=0.8)
# On Bluetooth's slots only the family separates a link from Bluetooth, which provides unlimited trials.
_BLUETOOTH_TIMING_REQUIREMENT = _FamilyRequirement(min_count=10, min_fraction=0.8)


class LinkMatcher:
    """The recent bursts of one source, by mode. For each epoch, call `add_bursts` and then `set_families`."""

    def __init__(self, links: Sequence[LinkDefinition], family_names: Sequence[str], counts: Counter[str]) -> None:
        self._counts = counts
        variants = (variant for link in links for mode in link.mode for variant in list_mode_variants(link.label, mode))
        self._variants = sorted(variants, key=lambda variant: variant.rank)
        self._labels = np.array([variant.label for variant in self._variants])
        self._ranks = np.array([variant.rank for variant in self._variants])
        self._modes = np.zeros(len(self._variants), MODE_DTYPE)
        for row, variant in zip(self._modes, self._variants, strict=True):
            burst_history.fill_mode_row(row, variant.mode, variant.max_snr)
        self._family_tables = [_create_family_table(variant.mode, family_names) for variant in self._variants]
        self._history = np.zeros((len(self._variants), HISTORY_LENGTH), ENTRY_DTYPE)
        self._trains = np.zeros(len(self._variants) * TRAINS_PER_MODE, TRAIN_DTYPE)
        self._next_burst_id = 0
        self._confirmed_trains: dict[int, PulseTrain] = {}  # the latest of each variant

    def add_bursts(self, measurements: Records, *, row_duration_s: float, is_tuned: bool, now_s: float) -> MatchResult:
        """Add bursts of BURST_MEASUREMENT_DTYPE, whose edges have a resolution of `row_duration_s`.

        Unless `is_tuned`, their frequencies are offsets from an unknown tuning.
        """
        first_id = self._next_burst_id
        self._next_burst_id += len(measurements)
        entries = np.empty(len(measurements), ENTRY_DTYPE)
        burst_history.fill_entries(measurements, first_id, row_duration_s, entries)
        log_odds = np.zeros(len(entries))
        train_count = update_trains(self._modes, self._history, entries, is_tuned, now_s, self._trains, log_odds)
        classify_mask = np.zeros(len(entries), bool)
        burst_history.select_sparse_bursts(self._modes, self._history, first_id, now_s, classify_mask)

        confirmed_trains: dict[int, list[PulseTrain]] = {}
        undecided_mode_indices = set()
        needs_dwell = False
        for record in self._trains[:train_count]:
            mode_index = int(record["mode_index"])
            members = self._history[mode_index].compress(record["member_mask"])
            train = PulseTrain(members, float(record["interval_s"]), float(record["log_odds"]))
            state = self._evaluate_train(mode_index, train)
            if state is _TrainState.CONFIRMED or (state is _TrainState.PROBABLE and not has_bluetooth_timing(members)):
                self._modes["log_odds"][mode_index] = train.log_odds
                self._modes["log_odds_time_s"][mode_index] = now_s
            if state is _TrainState.CONFIRMED:
                confirmed_trains.setdefault(mode_index, []).append(train)
            elif state is not _TrainState.REJECTED:
                new_ids = [burst_id for burst_id in members["id"].tolist() if burst_id >= first_id]
                for burst_id in new_ids[-_REQUESTS_PER_TRAIN:]:
                    classify_mask[burst_id - first_id] = True
                needs_dwell |= state is _TrainState.PROBABLE
                undecided_mode_indices.add(mode_index)
            elif train.log_odds >= CONFIRM_LOG_ODDS:
                self._counts["trains_of_another_family"] += 1

        detections = []
        for mode_index, trains in confirmed_trains.items():
            if now_s < self._modes["holdoff_until_s"][mode_index]:  # outranked in this epoch
                continue
            self._confirmed_trains[mode_index] = trains[0]
            is_outranked = (self._labels == self._labels[mode_index]) & (self._ranks > self._ranks[mode_index])
            self._modes["holdoff_until_s"][is_outranked] = now_s + _OUTRANKED_HOLDOFF_S
            holdoff_s = _UNDECIDED_HOLDOFF_S if mode_index in undecided_mode_indices else _HOLDOFF_S
            self._modes["holdoff_until_s"][mode_index] = now_s + holdoff_s
            detections += create_detections(self._variants[mode_index], trains, now_s)
        return MatchResult(entries["id"], classify_mask, log_odds, detections, needs_dwell)

    def set_families(self, burst_ids: Array, family_indices: Array) -> None:
        """Store the classification of some bursts, as indices into `family_names`."""
        if len(burst_ids):
            # A new array has one type and layout, so the kernel is compiled once.
            burst_history.store_families(self._modes, self._history, burst_ids, np.array(family_indices, np.int64))

    def resume_aperiodic_modes(self) -> None:
        """End the hold-off of the modes that stay on one channel. Call it after a retune."""
        self._modes["holdoff_until_s"][self._modes["min_airtime"] > 0] = 0

    def flush_detections(self, now_s: float) -> list[Detection]:
        """Return the detections that the last call of `set_families` has completed."""
        no_bursts = np.zeros(0, BURST_MEASUREMENT_DTYPE)
        return self.add_bursts(no_bursts, row_duration_s=0.0, is_tuned=True, now_s=now_s).detections

    def _evaluate_train(self, mode_index: int, train: PulseTrain) -> _TrainState:
        """Decide on a train by its log-odds and the families of its classified bursts."""
        counts = _FamilyCounts._make(count_families(train.members, self._family_tables[mode_index]).tolist())
        requirement = _get_family_requirement(train)
        informative_count = counts.informative
        if not train.interval_s:  # a long burst is often classified as the Wi-Fi that has collided with it
            informative_count -= min(counts.wifi, counts.matching)
        has_fraction = counts.matching >= requirement.min_fraction * informative_count
        has_count = counts.matching >= requirement.min_count

        is_confirmed = train.log_odds >= CONFIRM_LOG_ODDS and has_fraction and has_count
        mode = self._variants[mode_index].mode
        if is_confirmed and (counts.primary >= _MIN_PRIMARY_COUNT or _is_large_train(train, mode)):
            return self._evaluate_timing(mode_index, train, counts) if train.interval_s else _TrainState.CONFIRMED
        max_classified_count = _MAX_CLASSIFIED_COUNT if counts.matching else _MAX_CLASSIFIED_COUNT_WITHOUT_MATCH
        if counts.classified < max_classified_count or (has_fraction and informative_count):
            return _TrainState.PROBABLE if counts.matching else _TrainState.UNDECIDED
        return _TrainState.REJECTED

    def _evaluate_timing(self, mode_index: int, train: PulseTrain, counts: _FamilyCounts) -> _TrainState:
        """Decide on a periodic train that has its mode's family, and enough log-odds for the usual case."""
        variant = self._variants[mode_index]
        if is_slow_connection(train.members, train.interval_s, variant.mode.cycle_intervals):
            return _TrainState.REJECTED
        min_start_s = train.members["start_s"][-1] - _OUTRANKED_HOLDOFF_S
        for other_index, link in self._confirmed_trains.items():
            other = self._variants[other_index]
            is_other_link = (other.label, other.mode_id) != (variant.label, variant.mode_id)
            if is_other_link and link.members["start_s"][-1] > min_start_s and is_subset_of_link(train, link):
                return _TrainState.REJECTED
        if _may_be_everyday_traffic(variant, train):
            return _TrainState.PROBABLE
        is_unusual = variant.is_unusual_frequency(float(np.median(train.members["center_hz"])))
        if not (is_unusual or variant.mode.strict):
            return _TrainState.CONFIRMED
        entries = self._history[mode_index, : self._modes["entry_count"][mode_index]]
        if _is_subset_of_other_traffic(variant, train, entries):
            return _TrainState.REJECTED
        has_evidence = train.log_odds >= _STRICT_LOG_ODDS and len(train.members) >= _STRICT_BURST_COUNT
        has_evidence &= counts.matching >= _STRICT_MATCHING_FRACTION * counts.classified
        has_channels = not is_unusual or train.count_channels() >= _UNUSUAL_BAND_CHANNEL_COUNT
        return _TrainState.CONFIRMED if has_evidence and has_channels else _TrainState.PROBABLE


def _is_subset_of_other_traffic(variant: ModeVariant, train: PulseTrain, entries: Records) -> bool:
    """Return whether `train`, among the `entries` of its mode, fits another transmitter's grid better than its own."""
    mode = variant.mode
    is_one_packet_per_hop = mode.packets_per_hop == 1
    if keeps_to_frame(train.members, train.interval_s, _EVERYDAY_FRAMES_S, is_hop_cycle_exempt=is_one_packet_per_hop):
        return True
    if variant.rank is VariantRank.OFF_GRID and mode.family[0] != "lora" and is_on_ble_channels(train.members):
        return True
    if not is_one_packet_per_hop:
        return False
    is_defined = variant.rank is VariantRank.DEFINED
    if is_defined and contradicts_hop_cycle(train.members, train.interval_s, mode.cycle_intervals):
        return True
    return has_midpoint_bursts(train, entries)


def _may_be_everyday_traffic(variant: ModeVariant, train: PulseTrain) -> bool:
    """Return whether `train` does not yet show what separates its variant from a cellular, DECT or meter frame."""
    mode = variant.mode
    is_derived = variant.rank is not VariantRank.DEFINED
    if mode.jitter_ms >= _MIN_LOOSE_JITTER_MS and has_sensor_slot_timing(train.members):
        return True
    if mode.family[0] == "lora":  # a cellular frame can cut one long packet into a train on one channel
        return is_derived and train.count_channels() == 1
    if is_derived and keeps_to_frame(train.members, train.interval_s, _CORDLESS_FRAMES_S):
        return True
    has_subframe_timing = abs(train.interval_s / _SUBFRAME_S - 1) < _SUBFRAME_TOLERANCE
    return bool(mode.packets_per_hop) and has_subframe_timing and train.count_channels() <= _CONTROL_CHANNEL_COUNT


def _get_family_requirement(train: PulseTrain) -> _FamilyRequirement:
    if not train.interval_s:
        return _APERIODIC_REQUIREMENT
    return _BLUETOOTH_TIMING_REQUIREMENT if has_bluetooth_timing(train.members) else _DEFAULT_REQUIREMENT


def _is_large_train(train: PulseTrain, mode: LinkMode) -> bool:
    min_channel_count = 1 if mode.strict else _LARGE_TRAIN_CHANNEL_COUNT  # a strict mode's timing is checked further
    return len(train.members) >= _LARGE_TRAIN_BURST_COUNT and train.count_channels() >= min_channel_count


def _create_family_table(mode: LinkMode, family_names: Sequence[str]) -> Array:
    """Return whether a burst of each family adds to each field of _FamilyCounts, shape (families, fields)."""
    rows = [
        _FamilyCounts(
            classified=True,
            informative=name not in ("noise", UNKNOWN_FAMILY),
            matching=name in mode.family,
            wifi=name.startswith("wifi"),
            primary=name == mode.family[0],
        )
        for name in family_names
    ]
    return np.array(rows, bool)


@jit_kernel
def count_families(members: Records, family_table: Array) -> Array:
    """Return the sum of the rows of `family_table` that the classified `members` index."""
    counts = np.zeros(family_table.shape[1], np.int64)
    for member in members:
        if member["family"] != UNCLASSIFIED:
            for column in range(len(counts)):
                counts[column] += family_table[member["family"], column]
    return counts
