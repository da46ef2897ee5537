"""Compare the tail of the weak FSK detector's statistic on noise with the bound that its threshold assumes.

    .venv/bin/python tools/evaluate_weak_fsk.py [--rate 20e6] [--tracks 8] [--grids 500]

Each track is 2.5 s of new Gaussian noise. Every mode is tested on it with random grids, as if they had been predicted.
tools/evaluate_weak_links.py measures detection and false alerts.
"""

import argparse
from collections import Counter

import numpy as np

from dronewatch.dsp.stft import ENVELOPE_SAMPLES, Spectrogram, StftGeometry
from dronewatch.node.model_registry import ModelRegistry
from dronewatch.rf.detectors.weak_fsk import kernels, templates, tracks

TRACK_S = 2.5
EVIDENCE_LEVELS = (1, 2, 4, 6, 8, 10)


def create_noise_block(rng, geometry):
    row_count = int(TRACK_S * geometry.sample_rate / geometry.epoch_samples) * geometry.epoch_rows
    cells = np.empty((row_count // templates.count_pooled_rows(geometry), geometry.bin_count), np.float32)
    spectrogram = Spectrogram(geometry.bin_count)
    power = np.empty((geometry.epoch_rows, geometry.bin_count), np.float32)
    envelope = np.empty(geometry.epoch_samples // ENVELOPE_SAMPLES, np.float32)
    bin_powers = np.full(geometry.bin_count, 2, np.float32)
    for epoch_cells in np.split(cells, row_count // geometry.epoch_rows):
        spectrogram.compute_power(rng.standard_normal((geometry.epoch_samples, 2), np.float32), power, envelope)
        kernels.pool_rows(power, bin_powers, np.ones((len(power), 1), np.float32), epoch_cells)
    integral = np.zeros(np.add(cells.shape, 1), np.float32)
    kernels.integrate_excess(cells, integral)
    return tracks.CellBlock(cells, integral, segment_index=0, first_row=0, lowest_bin_hz=2.43e9)


def measure_noise_evidence(sample_rate, *, track_count, grid_count, seed):
    """Return the evidence, in nats, of `grid_count` random grids for each mode and track."""
    rng = np.random.default_rng(seed)
    geometry = StftGeometry.from_sample_rate(sample_rate)
    modes = templates.list_searchable_modes(ModelRegistry().links)
    hop_templates = [template for mode in modes if (template := templates.HopTemplate.from_variant(mode, geometry))]
    evidences = []
    for _ in range(track_count):
        block = create_noise_block(rng, geometry)
        for template in hop_templates:
            peaks = tracks.find_peaks(block, template, Counter())
            for period in rng.uniform(*template.period_range, grid_count):
                errors = tracks.SlotGrid(rng.uniform(0, period), period).get_errors(peaks.rows)
                is_hit = np.abs(errors) <= template.tolerance_rows
                bounds = tracks.compute_log_bounds(peaks.weights, is_hit, 2 * template.tolerance_rows / period)
                evidences.append(bounds.max())
    return np.array(evidences)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", type=float, default=20e6, help="the sample rate")
    parser.add_argument("--tracks", type=int, default=8)
    parser.add_argument("--grids", type=int, default=500, help="for each mode and track")
    parser.add_argument("--seed", type=int, default=18_000)
    options = parser.parse_args()
    evidences = measure_noise_evidence(
        options.rate, track_count=options.tracks, grid_count=options.grids, seed=options.seed
    )
    print(f"| Evidence, nats | Assumed probability | Measured in {len(evidences)} tests |\n|---|---|---|")
    for level in EVIDENCE_LEVELS:
        print(f"| {level} | {np.exp(-level):.1e} | {np.mean(evidences >= level):.1e} |")


if __name__ == "__main__":
    main()
