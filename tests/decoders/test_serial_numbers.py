import tomllib

import pytest

import write_serial_prefixes
from dronewatch.decoders.serial_numbers import TABLE_PATH, expand_serial, find_product
from support import needs_data


@pytest.mark.parametrize(
    ("serial", "expected"),
    [
        ("1581F6N8A23B2ML3Y3KR", ("DJI", "Air 3", False)),
        ("1581FZZZA23B2ML3Y3KR", ("DJI", None, False)),
        ("1581F446A23B2ML3Y3KR", ("DJI", "Agras T10 or Agras T30", False)),  # both declare this range
        ("1910F000000000000001", ("Potensic", "ATOM 2", False)),
        ("1910F916000000000001", ("Potensic", "RID-916", True)),  # inside the range of the ATOM 2
        ("187570000002", ("Bwine", "B112", True)),
        ("187575000002", ("Bwine", "B112S", True)),
        ("1787F03BM23090004000", ("BlueMark", None, False)),  # another make has declared some of these modules
        ("1581F6N8A23B", None),  # the length digit is wrong
        ("0000F6N8A23B2ML3Y3KR", None),
        ("", None),
    ],
)
def test_serial_number_implies_product(serial, expected):
    assert find_product(serial) == expected


@pytest.mark.parametrize(
    ("serial", "expected"),
    [
        ("3YTDJ1D0031Z53", "1581F3YTDJ1D0031Z530"),
        ("F5FJD239C00DW22E", "1581F5FJD239C00DW22E"),
        ("1581F5FJD239C00DW22E", "1581F5FJD239C00DW22E"),
        ("SIM00000000001", "SIM00000000001"),
    ],
)
def test_only_droneid_serial_of_listed_model_is_expanded(serial, expected):
    assert expand_serial(serial) == expected


@needs_data
def test_table_is_current():
    assert tomllib.loads(TABLE_PATH.read_text()) == write_serial_prefixes.create_table()
