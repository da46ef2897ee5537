from itertools import product

import numpy as np
import pytest

from dronewatch.dsp.viterbi import create_trellis, decode_convolutional, encode_convolutional

WIFI_TAPS = ((0, 2, 3, 5, 6), (0, 1, 2, 3, 6))
BLE_TAPS = ((0, 1, 2, 3), (0, 2, 3))
SHORT_TAPS = ((0, 1, 2), (0, 2))


def test_encoder_gives_the_textbook_output_of_the_7_5_code():
    coded_bits = encode_convolutional(np.array([1, 0, 1, 1, 0, 0]), SHORT_TAPS)
    assert "".join(map(str, coded_bits)) == "111000010111"


@pytest.mark.parametrize("is_terminated", [True, False])
@pytest.mark.parametrize("taps", [WIFI_TAPS, BLE_TAPS, SHORT_TAPS])
def test_decoder_agrees_with_an_exhaustive_search(taps, is_terminated):
    tail = (0,) * max(taps[0]) if is_terminated else ()
    inputs = np.array([bits + tail for bits in product((0, 1), repeat=9)])
    codewords = np.array([2.0 * encode_convolutional(bits, taps) - 1 for bits in inputs])
    for soft_bits in np.random.default_rng(0).standard_normal((20, codewords.shape[1]), np.float32):
        decoded = decode_convolutional(soft_bits, create_trellis(taps), is_terminated)
        assert decoded.tolist() == inputs[np.argmax(codewords @ soft_bits)].tolist()


def test_decoder_returns_no_bits_for_no_input():
    assert len(decode_convolutional(np.zeros(0, np.float32), create_trellis(WIFI_TAPS), True)) == 0


def test_code_without_symmetric_butterflies_is_refused():
    with pytest.raises(ValueError, match="delays 0 and 2"):
        create_trellis(((0, 1, 2), (0, 1)))
