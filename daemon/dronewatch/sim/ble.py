"""Bluetooth LE advertising packets with valid contents, on the 1M and Coded physical layers."""

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.protocols import ble, ble_phy
from dronewatch.protocols.ble_phy import Bits, Phy
from dronewatch.sim.single_carrier import shape_fsk_levels
from dronewatch.sim.waveform import Rng, Waveform, modulate_frequency

_SAMPLES_PER_SYMBOL = 8


def encode_packet(
    pdu: bytes, channel_index: int, phy: Phy, *, access_address: int = ble.ADVERTISING_ACCESS_ADDRESS
) -> Bits:
    """Return the symbols of the packet that carries `pdu`, from its preamble to its CRC and tail."""
    bits = ble_phy.unpack_bits(pdu + ble.compute_crc(pdu))
    bits ^= ble_phy.get_whitening_bits(channel_index)[: len(bits)]
    if phy != "1M":
        bits = np.pad(bits, (0, ble_phy.CODED_TAIL_BITS))
    return np.concatenate((ble_phy.encode_sync_word(phy, access_address), ble_phy.encode_bits(bits, phy)))


def create_ble_waveform(
    pdu: bytes,
    channel_index: int,
    phy: Phy = "1M",
    *,
    modulation_index: float = ble_phy.NOMINAL_MODULATION_INDEX,
    carrier_error_hz: float = 0.0,
    carrier_drift_hz: float = 0.0,
    clock_ppm: float = 0.0,
    access_address: int = ble.ADVERTISING_ACCESS_ADDRESS,
) -> Waveform:
    """Return the packet that carries `pdu`, whitened for `channel_index`. Its SNR refers to a bandwidth of 1 MHz.

    The carrier moves linearly by `carrier_drift_hz` during the packet. `clock_ppm` is the error of the symbol rate.
    """
    symbols = encode_packet(pdu, channel_index, phy, access_address=access_address)
    symbol_rate = ble_phy.SYMBOL_RATE * (1 + 1e-6 * clock_ppm)
    sample_rate = _SAMPLES_PER_SYMBOL * symbol_rate

    def generate_samples(rng: Rng) -> Array:
        levels = shape_fsk_levels(2.0 * symbols - 1, _SAMPLES_PER_SYMBOL, ble_phy.BANDWIDTH_TIME_PRODUCT)
        carrier_hz = carrier_error_hz + np.linspace(0, carrier_drift_hz, len(levels))
        samples = modulate_frequency(carrier_hz + levels * modulation_index * symbol_rate / 2, sample_rate)
        return samples * complex(np.exp(2j * np.pi * rng.random()))

    return Waveform("fsk", ble.CHANNEL_WIDTH_HZ, len(symbols) / symbol_rate, sample_rate, generate_samples)
