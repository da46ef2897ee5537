"""The loops of the weak OcuSync detector. Complex arrays are passed as float32 views, with I and Q interleaved."""

import numpy as np

from dronewatch.dsp.arrays import Array, Float32, jit_without_refcounts

BLOCK_SAMPLES = 128  # a block's power has a standard deviation of 9% on noise
_MIN_POWER = 1e-20


@jit_without_refcounts
def weight_blocks(values: Array, zero_level: float, out: Float32) -> None:
    """Fill `out` with the receiver's interleaved `values`, each block divided by its power relative to a quiet block's.

    The product of two such samples has the weight that maximises the SNR of a correlation.
    """
    zero32 = np.float32(zero_level)
    block_length = 2 * BLOCK_SAMPLES
    quiet_energy = np.float32(0)
    for block in range(len(out) // block_length):
        first = np.uint64(block * block_length)
        energy = np.float32(_MIN_POWER)
        for i in range(np.uint64(block_length)):
            value = np.float32(values[first + i]) - zero32
            out[first + i] = value
            energy += value * value
        # The quiet level falls quickly and rises slowly, so that it stays near the noise during a packet.
        if block == 0:
            quiet_energy = energy
        quiet_energy *= np.float32(0.9 if energy < 0.7 * quiet_energy else 0.999 if energy < quiet_energy else 1.001)
        gain = np.sqrt(np.float32(block_length) * min(energy, quiet_energy)) / energy
        for i in range(np.uint64(block_length)):
            out[first + i] *= gain


@jit_without_refcounts
def load_symbols(values: Array, zero_level: float, starts: Array, mixer: Float32, out: Float32) -> None:
    """Fill a row of `out` for each of `starts` with the samples times `mixer`, zero-padded and centred on index 0."""
    zero32 = np.float32(zero_level)
    length = len(mixer) // 2
    half_length = length // 2
    for row in range(len(starts)):
        padding_stop = out.shape[1] - 2 * half_length
        out[row, 2 * (length - half_length) : padding_stop] = 0
        for first, count, column in ((0, half_length, padding_stop), (half_length, length - half_length, 0)):
            source = values[2 * (starts[row] + first) :]
            factors = mixer[2 * first :]
            target = out[row, column:]
            for i in range(count):
                real = np.float32(source[2 * i]) - zero32
                imag = np.float32(source[2 * i + 1]) - zero32
                target[2 * i] = real * factors[2 * i] - imag * factors[2 * i + 1]
                target[2 * i + 1] = real * factors[2 * i + 1] + imag * factors[2 * i]


@jit_without_refcounts
def interpolate_carriers(spectra: Float32, first_bins: Array, taps: Float32, out: Float32, powers: Float32) -> None:
    """Fill the rows of `out` from four bins of `spectra` for each subcarrier, and `powers` with each tile's energy."""
    tile_length = out.shape[1] // powers.shape[1]
    for row in range(len(out)):
        spectrum = spectra[row]
        carriers = out[row]
        for carrier in range(len(first_bins)):
            first = np.uint64(2 * first_bins[carrier])
            real = imag = np.float32(0)
            for tap in range(4):
                real += taps[carrier, tap] * spectrum[first + np.uint64(2 * tap)]
                imag += taps[carrier, tap] * spectrum[first + np.uint64(2 * tap + 1)]
            carriers[2 * carrier] = real
            carriers[2 * carrier + 1] = imag
        for tile in range(powers.shape[1]):
            first = np.uint64(tile * tile_length)
            energy = np.float32(_MIN_POWER)
            for i in range(np.uint64(tile_length)):
                energy += carriers[first + i] * carriers[first + i]
            powers[row, tile] = energy


@jit_without_refcounts
def scale_tiles(carriers: Float32, gains: Float32) -> None:
    """Multiply each tile of `carriers` by its element of `gains`, shape (symbols, tiles)."""
    tile_length = carriers.shape[1] // gains.shape[1]
    for row in range(len(carriers)):
        values = carriers[row]
        for tile in range(gains.shape[1]):
            first = np.uint64(tile * tile_length)
            gain = gains[row, tile]
            for i in range(np.uint64(tile_length)):
                values[first + i] *= gain


@jit_without_refcounts
def fold_products(carriers: Float32, out: Float32) -> None:
    """Add the products of subcarriers two apart in each row of `carriers` to `out`, modulo its number of rows."""
    for row in range(len(carriers)):
        lower = carriers[row]
        upper = carriers[row, 4:]
        sums = out[row % len(out)]
        for i in range(len(upper) // 2):
            sums[2 * i] += upper[2 * i] * lower[2 * i] + upper[2 * i + 1] * lower[2 * i + 1]
            sums[2 * i + 1] += upper[2 * i + 1] * lower[2 * i] - upper[2 * i] * lower[2 * i + 1]


@jit_without_refcounts
def load_combs(carriers: Float32, template: Float32, out: Float32) -> None:
    """Fill `out`, shape (symbols, 2, n), with the even and the odd subcarriers times `template`, zero-padded."""
    comb_length = len(template) // 4
    for row in range(len(carriers)):
        values = carriers[row]
        for comb in range(2):
            source = values[2 * comb :]
            factors = template[2 * comb :]
            target = out[row, comb]
            for i in range(comb_length):
                target[2 * i] = source[4 * i] * factors[4 * i] - source[4 * i + 1] * factors[4 * i + 1]
                target[2 * i + 1] = source[4 * i] * factors[4 * i + 1] + source[4 * i + 1] * factors[4 * i]
            target[2 * comb_length :] = 0


@jit_without_refcounts
def compute_relative_power(spectra: Float32, out: Float32) -> None:
    """Fill each row of `out` with the power of that row of `spectra`, relative to its mean."""
    for row in range(len(out)):
        values = spectra[row]
        powers = out[row]
        total = np.float32(_MIN_POWER)
        for i in range(len(powers)):
            powers[i] = values[2 * i] * values[2 * i] + values[2 * i + 1] * values[2 * i + 1]
            total += powers[i]
        scale = np.float32(len(powers)) / total
        for i in range(len(powers)):
            powers[i] *= scale
