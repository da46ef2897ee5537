import subprocess
import sys

from support import TEST_TIMEOUT_S

# Prints the number of full collections while 400,000 objects are created, and whether the thresholds are restored.
ALLOCATION_SCRIPT = """
import gc
from dronewatch.cli.garbage_collection import defer_first_full_collection

gc.collect()
original_thresholds = gc.get_threshold()
initial_count = gc.get_stats()[2]["collections"]
defer_first_full_collection()
objects = [[] for _ in range(400_000)]
print(gc.get_stats()[2]["collections"] - initial_count)
gc.collect()
print(gc.get_threshold() == original_thresholds, gc.callbacks == [])
"""


def test_only_first_full_collection_is_deferred():
    output = subprocess.check_output([sys.executable, "-c", ALLOCATION_SCRIPT], text=True, timeout=TEST_TIMEOUT_S)
    assert output.split() == ["0", "True", "True"]
