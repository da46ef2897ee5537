"""Print the tail on Gaussian noise of the sync statistic of analog video, and how often the survey proposes a check.

.venv/bin/python tools/evaluate_video_tail.py [EPOCH_COUNT]
"""

import sys

import numpy as np

from dronewatch.dsp.stft import ENVELOPE_SAMPLES, Spectrogram, StftGeometry
from dronewatch.rf.detectors.video_raster import compute_raster
from dronewatch.rf.detectors.video_signature import measure_step_significance
from dronewatch.rf.detectors.weak_video.survey import LineRateSurvey
from dronewatch.rf.snippet import IqSnippet

POSITIONS = range(0, 64, 3)
THRESHOLDS = (2, 3, 3.5, 4, 4.5)


def measure_noise(sample_rate, epoch_count, seed):
    """Return the significances at many positions and bins, and the number of surveys that proposed a check."""
    rng = np.random.default_rng(seed)
    geometry = StftGeometry.from_sample_rate(sample_rate)
    survey = LineRateSurvey(sample_rate, geometry.bin_count)
    power = np.empty((geometry.epoch_rows, geometry.bin_count), np.float32)
    envelope = np.empty(geometry.epoch_samples // ENVELOPE_SAMPLES, np.float32)
    significances = []
    proposal_count = 0
    for _ in range(epoch_count):
        samples = rng.standard_normal((geometry.epoch_samples, 2), np.float32)
        Spectrogram(geometry.bin_count).compute_power(samples, power, envelope)
        proposal_count += bool(survey.find_line_rates(samples, power))
        raster = compute_raster(IqSnippet(samples, sample_rate, 0.0, sample_rate), 15_625.0)
        bins = range(len(raster.offsets_hz))
        significances += [
            measure_step_significance(raster, position, index) for position in POSITIONS for index in bins
        ]
    return np.array(significances), proposal_count


def main():
    epoch_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print(f"| Rate | Values | {' | '.join(f'over {value}' for value in THRESHOLDS)} | Surveys with a proposal |")
    print("|---" * (len(THRESHOLDS) + 3) + "|")
    print(f"| Assumed bound | | {' | '.join(f'{np.exp(-(value**2) / 2) / 2:.1e}' for value in THRESHOLDS)} | |")
    for sample_rate in (2.4e6, 10e6):
        significances, proposal_count = measure_noise(sample_rate, epoch_count, seed=18_000)
        tail = " | ".join(f"{np.mean(significances > value):.1e}" for value in THRESHOLDS)
        print(f"| {sample_rate / 1e6:g} MS/s | {len(significances)} | {tail} | {proposal_count}/{epoch_count} |")


if __name__ == "__main__":
    main()
