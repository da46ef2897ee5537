"""The packet buffer between a capture thread and the pipeline."""

import threading
from collections import deque

from dronewatch.sources.base import PacketBatch


class PacketQueue:
    """Holds about `capacity` packets for one writer and one reader. A batch itself counts as one, so none is free."""

    def __init__(self, capacity: int) -> None:
        self.lost_count = 0
        self._capacity = capacity
        self._condition = threading.Condition()
        self._batches: deque[PacketBatch] = deque()
        self._size = 0
        self._written_s = 0.0
        self._read_s = 0.0
        self._is_closed = False

    @property
    def fill_fraction(self) -> float:
        """The fraction of the capacity that is unread."""
        return min(self._size / self._capacity, 1.0)

    @property
    def unread_s(self) -> float:
        """The source time that the unread batches span."""
        return self._written_s - self._read_s

    def write(self, batch: PacketBatch, *, wait: bool) -> bool:
        """Append `batch`, and return False once the queue is closed. Unless `wait`, a full queue drops and counts."""
        with self._condition:
            if wait:
                self._condition.wait_for(lambda: self._is_closed or self._size < self._capacity)
            if self._is_closed:
                return False
            if self._size >= self._capacity:
                self.lost_count += len(batch.packets)
                return True
            self._batches.append(batch)
            self._size += len(batch.packets) + 1
            self._written_s = batch.end_s
            self._condition.notify_all()
            return True

    def read(self) -> PacketBatch | None:
        """Wait for a batch and return it, or None at the end."""
        with self._condition:
            self._condition.wait_for(lambda: self._batches or self._is_closed)
            if not self._batches:
                return None
            batch = self._batches.popleft()
            self._size -= len(batch.packets) + 1
            self._read_s = batch.end_s
            self._condition.notify_all()
            return batch

    def close(self) -> None:
        """End the stream. The reader gets the remaining batches, and a blocked `write` returns False."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
