"""The hot loops of the channeliser. Complex arrays are passed as float32, with I and Q interleaved."""

import numpy as np

from dronewatch.dsp.arrays import Array, Float32, jit_kernel, jit_without_refcounts
from dronewatch.rf.segmentation.noise_measurement import select_order_statistic

CELL_BINS = 16  # the bins of a block's spectrum in one bin of the spectrogram
# A cell of noise exceeds this ratio to its mean with a probability of 1e-4. A stronger one contains a narrow signal.
_EXCISION_RATIO = 2.2
# Two groups of noise exceed this power with a probability below 1e-3. Stronger ones contain a burst.
_BURST_POWER = 1.8


@jit_without_refcounts
def load_blocks(values: Array, offset: float, scale: float, hop_samples: int, window: Float32, out: Float32) -> None:
    """Scale and window the blocks of `values`, which start every `hop_samples`, into the rows of `out`."""
    offset32 = np.float32(offset)
    scale32 = np.float32(scale)
    for row in range((len(values) - len(window)) // (2 * hop_samples) + 1):
        source = values[2 * row * hop_samples :]
        target = out[row]
        for i in range(len(window)):
            target[i] = (np.float32(source[i]) - offset32) * scale32 * window[i]


@jit_kernel
def gather_bins(spectra: Float32, first_bin: int, gains: Float32, is_excised: bool, out: Float32) -> None:
    """Multiply the bins of each row of `spectra` from `first_bin` by `gains`, into the start of that row of `out`.

    If `is_excised`, a cell that stands out from the row's median, and from a power of 1, is attenuated to that level.
    """
    cell_length = 2 * CELL_BINS
    cell_powers = np.empty(len(gains) // cell_length, np.float32)
    for row in range(len(spectra)):
        source = spectra[row, 2 * first_bin :]
        target = out[row]
        strong_count = 0
        for cell in range(len(cell_powers)):
            cell_start = np.uint64(cell * cell_length)
            energy = np.float32(0)
            for i in range(np.uint64(cell_length)):
                value = source[cell_start + i] * gains[cell_start + i]
                target[cell_start + i] = value
                energy += value * value
            cell_powers[cell] = energy / CELL_BINS
            strong_count += int(energy > _EXCISION_RATIO * CELL_BINS)
        padding = target[len(gains) :]
        for i in range(len(padding)):
            padding[i] = 0
        if not (is_excised and strong_count):
            continue
        level = 1.0
        if 2 * strong_count >= len(cell_powers):
            level = max(level, select_order_statistic(cell_powers, len(cell_powers) // 2))
        for cell in range(len(cell_powers)):
            if cell_powers[cell] > _EXCISION_RATIO * level:
                attenuation = np.float32(np.sqrt(level / cell_powers[cell]))
                cell_start = np.uint64(cell * cell_length)
                for i in range(np.uint64(cell_length)):
                    target[cell_start + i] *= attenuation


@jit_without_refcounts
def store_blocks(blocks: Float32, mixer: Float32, phase: float, phase_step: float, out: Float32) -> None:
    """Fill each row of `out` with the middle of that row of `blocks`, times `mixer` and the block's phase rotation."""
    guard_length = (blocks.shape[1] - out.shape[1]) // 2
    for row in range(len(out)):
        cosine = np.float32(np.cos(phase + row * phase_step))
        sine = np.float32(np.sin(phase + row * phase_step))
        source = blocks[row, guard_length:]
        target = out[row]
        for i in range(len(target) // 2):
            real = mixer[2 * i] * cosine - mixer[2 * i + 1] * sine
            imag = mixer[2 * i] * sine + mixer[2 * i + 1] * cosine
            target[2 * i] = source[2 * i] * real - source[2 * i + 1] * imag
            target[2 * i + 1] = source[2 * i] * imag + source[2 * i + 1] * real


@jit_without_refcounts
def weight_bursts(values: Float32, group_samples: int, weights: Float32) -> None:
    """Divide each group of `values` that is in a burst by its power, in place, and write the factors to `weights`.

    A group's power is its mean with the stronger of its neighbours, so that the edges of a burst are included.
    """
    group_length = 2 * group_samples
    for group in range(len(weights)):
        source = values[group * group_length : (group + 1) * group_length]
        energy = np.float32(0)
        for i in range(len(source)):
            energy += source[i] * source[i]
        weights[group] = energy / group_samples
    previous_power = np.float32(0)
    for group in range(len(weights)):
        next_power = weights[group + 1] if group + 1 < len(weights) else np.float32(0)
        power = (weights[group] + max(previous_power, next_power)) / 2
        previous_power = weights[group]
        weights[group] = 1
        if power > _BURST_POWER:
            weight = np.float32(1 / power)
            weights[group] = weight
            target = values[group * group_length : (group + 1) * group_length]
            for i in range(len(target)):
                target[i] *= weight
