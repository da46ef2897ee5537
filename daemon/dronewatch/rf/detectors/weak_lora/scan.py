"""One epoch's work on samples: the search, the measurement of its hits, and the probes that those predict."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dronewatch.dsp.arrays import Array
from dronewatch.rf.channeliser import Channeliser
from dronewatch.rf.detectors.weak_lora.modes import MAX_CLOCK_ERROR, Modulation
from dronewatch.rf.detectors.weak_lora.payload import PayloadProbe, measure_payload_profile
from dronewatch.rf.detectors.weak_lora.preamble import PreambleProbe, measure_preamble
from dronewatch.rf.detectors.weak_lora.search import Hit, PreambleSearch

# Noise reaches the first about once in 3 s, and the second in about one probe of 600.
MIN_SEARCHED_STATISTIC = 19.0
MIN_PREDICTED_STATISTIC = 14.0
# The packets of a hop are about equally strong. Much less is the payload, or a part of an adjacent channel's chirp.
_MIN_NEIGHBOUR_RATIO = 0.4
# A packet predicts others on its channel up to this many slots away: telemetry may take every second slot.
MAX_PREDICTED_SLOTS = 2
_HIT_FREQUENCY_ERROR_BINS = 0.8  # half of a bin, and more if the preamble fills only a part of the window
_PREDICTED_FREQUENCY_ERROR = 0.01  # in line spacings
_MIN_OVERLAP_SYMBOLS = 2  # of a hit's window with its preamble
# A preamble above the first statistic has a delimiter above the second, unless that is masked.
_STRONG_STATISTIC = 100.0
_VISIBLE_DELIMITER_STATISTIC = 4.0
# Payloads are measured when a modulation has this many packets without neighbours, which may be one for each hop.
_MIN_PACKETS_FOR_PAYLOAD = 2
# The budget is in probes. One has a fixed cost, and a cost for the samples that it reads.
_SAMPLES_PER_PROBE = 30_000

Probe = PreambleProbe | PayloadProbe


class LoraPacket(NamedTuple):
    """A measured preamble, in source time and absolute frequency."""

    modulation: Modulation
    direction: int
    center_hz: float
    preamble_end_s: float
    statistic: float
    delimiter_statistic: float
    snr: float
    is_predicted: bool  # by another packet of its hop

    @property
    def has_masked_end(self) -> bool:
        """Whether a burst has masked the delimiter, so that `preamble_end_s` may be wrong by half of the preamble."""
        return self.statistic > _STRONG_STATISTIC and self.delimiter_statistic < _VISIBLE_DELIMITER_STATISTIC


@dataclass
class ScanResult:
    packets: list[LoraPacket] = field(default_factory=list)
    payload_profiles: list[tuple[Modulation, float, Array]] = field(default_factory=list)  # by `preamble_end_s`
    deferred_probes: list[Probe] = field(default_factory=list)  # their samples have not arrived
    cost: float = 0.0  # in probes
    refused_count: int = 0


@dataclass(frozen=True)
class Scan:
    """A job. It reads nothing that the source's thread modifies."""

    channeliser: Channeliser
    segment_start_s: float
    center_hz: float
    search: PreambleSearch
    modulations: Sequence[Modulation]  # to search for
    focus: Modulation | None
    search_range: tuple[int, int]  # of input samples
    probes: Sequence[Probe]  # deferred by earlier epochs
    known_packets: Mapping[Modulation, Sequence[LoraPacket]]
    max_cost: float

    def run(self) -> ScanResult:
        result = ScanResult()
        channeliser = self.channeliser
        sample_rate = channeliser.geometry.sample_rate
        probes = deque(self.probes)
        if self.modulations:
            hits = self.search.find_hits(channeliser, self.modulations, *self.search_range, self.focus)
            probes += _create_hit_probes(hits)
        while probes:
            probe = probes.popleft()
            if probe.stop_s * sample_rate > channeliser.stop:
                result.deferred_probes.append(probe)
            elif probe.start_s * sample_rate < channeliser.history_start or self._is_measured(probe, result):
                continue
            elif result.cost >= self.max_cost:
                result.refused_count += 1
            else:
                result.cost += 1 + (probe.stop_s - probe.start_s) * sample_rate / _SAMPLES_PER_PROBE
                probes.extendleft(self._run_probe(probe, result))
        return result

    def _run_probe(self, probe: Probe, result: ScanResult) -> list[Probe]:
        """Add the probe's finding to `result`, and return the probes that follow from it."""
        modulation = probe.modulation
        if isinstance(probe, PayloadProbe):
            profile = measure_payload_profile(self.channeliser, probe)
            result.payload_profiles.append((modulation, self.segment_start_s + probe.preamble_end_s, profile))
            return []
        preamble = measure_preamble(self.channeliser, probe)
        if preamble is None:
            return []
        is_predicted = probe.max_time_error_s > 0
        packet = LoraPacket(
            modulation,
            probe.direction,
            self.center_hz + preamble.offset_hz,
            self.segment_start_s + preamble.end_s,
            preamble.statistic,
            preamble.delimiter_statistic,
            preamble.snr,
            is_predicted,
        )
        result.packets.append(packet)
        if is_predicted:
            return []
        probes: list[Probe] = []
        known_packets = self.known_packets.get(modulation, ())
        if len(known_packets) >= _MIN_PACKETS_FOR_PAYLOAD and not has_predicted_packets(known_packets):
            probes.append(PayloadProbe(modulation, probe.direction, preamble.offset_hz, preamble.end_s))
        probes += create_neighbour_probes(
            modulation,
            probe.direction,
            preamble.offset_hz,
            preamble.end_s,
            end_error_symbols=modulation.max_preamble_symbols // 2 if packet.has_masked_end else 1,
            min_statistic=_MIN_NEIGHBOUR_RATIO * min(packet.statistic, _STRONG_STATISTIC),
        )
        return probes

    def _is_measured(self, probe: Probe, result: ScanResult) -> bool:
        """Return whether `probe` is for the preamble of a packet that has already been found."""
        if isinstance(probe, PayloadProbe):
            return False
        modulation = probe.modulation
        return any(
            packet.modulation is modulation
            and probe.start_s < packet.preamble_end_s - self.segment_start_s < probe.stop_s
            and abs(packet.center_hz - self.center_hz - probe.offset_hz) < modulation.bandwidth_hz
            for packet in (*self.known_packets.get(modulation, ()), *result.packets)
        )


def has_predicted_packets(packets: Sequence[LoraPacket]) -> bool:
    """Return whether more of `packets` were predicted than noise explains, so that a hop has several packets."""
    return 4 * sum(packet.is_predicted for packet in packets) > len(packets)


def _create_hit_probes(hits: Sequence[Hit]) -> list[PreambleProbe]:
    """Return a probe for the best hit of each preamble. The modulations take turns, so that none starves another."""
    ranked_hits: list[tuple[int, Hit]] = []
    hit_counts: Counter[Modulation] = Counter()
    for hit in sorted(hits, key=lambda hit: -hit.statistic):
        modulation = hit.modulation
        if not any(
            other.modulation is modulation
            and abs(other.offset_hz - hit.offset_hz) < modulation.bandwidth_hz
            and abs(other.time_s - hit.time_s) < modulation.min_preamble_symbols * modulation.symbol_s
            for _, other in ranked_hits
        ):
            ranked_hits.append((hit_counts[modulation], hit))
            hit_counts[modulation] += 1
    return [
        PreambleProbe(
            hit.modulation,
            hit.direction,
            hit.offset_hz,
            max_frequency_error=_HIT_FREQUENCY_ERROR_BINS / hit.window_symbols,
            last_chirp_s=hit.time_s - (hit.window_symbols // 2 - _MIN_OVERLAP_SYMBOLS + 1) * hit.modulation.symbol_s,
            end_count=hit.window_symbols + hit.modulation.max_preamble_symbols - _MIN_OVERLAP_SYMBOLS,
            max_time_error_s=0.0,
            min_statistic=MIN_SEARCHED_STATISTIC,
        )
        for _, hit in sorted(ranked_hits, key=lambda ranked_hit: ranked_hit[0])
    ]


def create_neighbour_probes(
    modulation: Modulation,
    direction: int,
    offset_hz: float,
    preamble_end_s: float,
    *,
    end_error_symbols: int = 1,
    min_statistic: float = 0.0,
) -> Iterator[PreambleProbe]:
    """Yield a probe for each nearby slot of every mode that has several packets in a hop, the farthest first."""
    time_errors_s = {
        round(sign * slot_count * mode.interval_s, 9): mode.jitter_s + MAX_CLOCK_ERROR * slot_count * mode.interval_s
        for mode in modulation.modes
        for slot_count in range(1, min(MAX_PREDICTED_SLOTS + 1, mode.packets_per_hop))
        for sign in (-1, 1)
    }
    for delay_s in sorted(time_errors_s, key=abs, reverse=True):
        yield PreambleProbe(
            modulation,
            direction,
            offset_hz,
            max_frequency_error=_PREDICTED_FREQUENCY_ERROR,
            last_chirp_s=preamble_end_s + delay_s - (end_error_symbols + 0.5) * modulation.symbol_s,
            end_count=2 * end_error_symbols + 1,
            max_time_error_s=time_errors_s[delay_s],
            min_statistic=max(min_statistic, MIN_PREDICTED_STATISTIC),
        )
