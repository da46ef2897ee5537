"""Compare the weak LoRa detector's preambles in Gaussian noise with the bounds that its threshold assumes.

    .venv/bin/python tools/evaluate_lora_noise.py [--duration 60] [--rate 2.4e6] [--center 915e6] [--seed N]

The first table counts the preambles that the search finds, and the second those at predicted times.
"""

import argparse
import math

import numpy as np

from dronewatch.dsp.stft import StftGeometry
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.rf.channeliser import Channeliser
from dronewatch.rf.detectors.weak_lora.modes import list_modulations
from dronewatch.rf.detectors.weak_lora.preamble import measure_preamble
from dronewatch.rf.detectors.weak_lora.scan import Scan, create_neighbour_probes
from dronewatch.rf.detectors.weak_lora.search import PreambleSearch
from dronewatch.rf.detectors.weak_lora.trains import HYPOTHESES_PER_PREDICTION, HYPOTHESES_PER_SAMPLE
from dronewatch.rf.sample_history import SampleHistory
from dronewatch.rf.segmentation.noise_floor import NoiseFloor

SEARCH_THRESHOLDS = (19, 21, 23, 25)
PREDICTION_THRESHOLDS = (8, 10, 12, 14)


def measure_noise_tails(*, sample_rate, center_hz, duration_s, seed):
    """Return rows of (threshold, count, bound) for a search of every sample, and for predicted preambles."""
    rng = np.random.default_rng(seed)
    geometry = StftGeometry.from_sample_rate(sample_rate)
    links = ModelRegistry().rf_models.links
    modulations = [each for each in list_modulations(links) if each.is_possible_at(center_hz, sample_rate)]
    search = PreambleSearch(geometry, modulations)
    floor = NoiseFloor(np.full(geometry.bin_count, 2, np.float32), 2.0, np.zeros((0, 2), int))
    history = SampleHistory(2 * geometry.epoch_samples)
    channeliser = None
    deferred_probes, searched, predicted = [], [], []
    while history.stop < duration_s * sample_rate:
        history.append_samples(rng.standard_normal((geometry.epoch_samples, 2), np.float32))
        channeliser = Channeliser(geometry, history, floor, channeliser)
        search_range = (channeliser.start, channeliser.stop)
        scan = Scan(channeliser, 0.0, center_hz, search, modulations, None, search_range, deferred_probes, {}, math.inf)
        result = scan.run()
        deferred_probes = result.deferred_probes
        searched += [packet.statistic for packet in result.packets if not packet.is_predicted]
        for modulation in modulations:
            offset_hz = rng.uniform(-0.45, 0.45) * sample_rate
            probe = next(create_neighbour_probes(modulation, 1, offset_hz, 0.0))
            delay_s = channeliser.stop / sample_rate - probe.stop_s
            probe = probe._replace(last_chirp_s=probe.last_chirp_s + delay_s, min_statistic=PREDICTION_THRESHOLDS[0])
            preamble = measure_preamble(channeliser, probe)
            predicted.append(preamble.statistic if preamble else 0.0)
    search_hypotheses = HYPOTHESES_PER_SAMPLE * history.stop * 2 * len(modulations)
    return [
        [(value, sum(each > value for each in statistics), hypothesis_count * math.exp(-value)) for value in thresholds]
        for statistics, hypothesis_count, thresholds in (
            (searched, search_hypotheses, SEARCH_THRESHOLDS),
            (predicted, HYPOTHESES_PER_PREDICTION * len(predicted), PREDICTION_THRESHOLDS),
        )
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--duration", type=float, default=60, help="in seconds")
    parser.add_argument("--rate", type=float, default=2.4e6, help="in samples a second")
    parser.add_argument("--center", type=float, default=915e6, help="in Hz")
    parser.add_argument("--seed", type=int, default=18000)
    options = parser.parse_args()
    for rows in measure_noise_tails(
        sample_rate=options.rate, center_hz=options.center, duration_s=options.duration, seed=options.seed
    ):
        print("| Statistic above | Count | Assumed bound |\n|---|---|---|")
        print("".join(f"| {value} | {count} | {bound:.1f} |\n" for value, count, bound in rows))


if __name__ == "__main__":
    main()
