"""Garbage collector settings that shorten the start and the exit of a command."""

import atexit
import gc

_OLDEST_GENERATION = 2
# In collections of the middle generation, which are about 7,700 new objects apart. Start-up needs fewer than this.
_FIRST_FULL_COLLECTION_THRESHOLD = 100


def defer_first_full_collection() -> None:
    """Raise the threshold of the oldest generation until its first collection, whether automatic or explicit.

    Imports and numba's cache create objects that are never freed, and every full collection traverses all of them.
    """
    young_threshold, middle_threshold, old_threshold = gc.get_threshold()

    def restore_thresholds(phase: str, details: dict[str, int]) -> None:
        if details["generation"] == _OLDEST_GENERATION:
            gc.set_threshold(young_threshold, middle_threshold, old_threshold)
            gc.callbacks.remove(restore_thresholds)

    gc.set_threshold(young_threshold, middle_threshold, _FIRST_FULL_COLLECTION_THRESHOLD)
    gc.callbacks.append(restore_thresholds)


def skip_collection_at_exit() -> None:
    """Exclude every object from the interpreter's final collections. The operating system frees the memory."""
    atexit.register(gc.freeze)
