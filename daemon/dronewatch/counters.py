"""The keys of the `counts` in health messages, which are also Prometheus label values and therefore public.

A detector describes its own keys in its `DetectorSpec`. `docs/reference.md` is generated from both.
"""

SOURCE_COUNTS = {
    "epochs": "Epochs processed",
    "silent_epochs": "Epochs of constant samples, from a muted or faulty input",
    "samples_lost": "Samples lost in the device, its driver or the ring buffer",
    "samples_repeated": "Stale samples that a driver delivered a second time, which were discarded",
    "device_losses": "Device failures after which the device was reopened",
    "retunes": "Tuning commands sent to the receiver",
    "samples_while_settling": "Samples discarded around a retune",
    "lingers": "Dwell times that a sweep extended because a detector had a candidate",
    "returns_to_alerts": "Revisits by a sweep to the frequency of an open alert",
    "invalid_samples": "Samples of a recording that were NaN, infinite or out of range, and were read as zero",
    "invalid_packets": "Compressed audio packets that could not be decoded",
    "cut_off_samples": "Incomplete samples at the end of a file",
    "samples_missing_at_end": "Samples that a file's header declares and the file lacks",
    "samples_lost_by_recorder": "Samples missing from a recording, according to its SigMF `core:global_index`",
    "samples_between_excerpts": "Samples omitted between the excerpts of an evidence recording",
    "bursts": "Bursts that the segmenter found",
    "bursts_classified": "Bursts that were given to the family classifier",
    "bursts_that_were_noise": "Bursts discarded as the receiver's passband or a change in its gain",
    "by_products_of_bursts": "Spurious bursts discarded as spectral leakage, key clicks or IQ images of another",
    "epochs_with_too_many_bursts": "Epochs that reached the segmenter's limit on bursts",
    "classifications_over_budget": "Classifications omitted because of the rate limit",
    "classifications_shed": "Classifications omitted because the ring buffer was over half full",
    "weak_searches_shed": "Epochs that were not searched for weak LoRa, OcuSync or DroneID, for the same reason",
    "malformed_frames": "Frames with a drone protocol's identifier and truncated or inconsistent contents",
    "frames": "Wi-Fi frames, Bluetooth frames and advertising reports that a packet source has read",
    "drone_frames": "Frames of a packet source that were a drone's",
    "packets_lost": "Frames lost in the adapter, the kernel or the packet queue",
    "frames_with_bad_checksum": "Frames of a packet source that were discarded because of their CRC or FCS",
    "invalid_frames": "Frames whose radiotap, HCI or sniffer header was truncated or inconsistent",
    "incomplete_advertisements": "Extended advertisements whose last fragment did not arrive",
    "cut_off_frames": "Incomplete records at the end of a capture file",
    "frames_cut_by_snap_length": "Frames of which a capture file holds only the start",
    "frames_of_unsupported_link_types": "Frames from a pcapng's interfaces that are neither Wi-Fi nor Bluetooth",
    "timestamp_jumps": "Steps in a capture file's timestamps, backward or of over a day, that source time omits",
    "slices_over_budget": "Raw slices that a paper's classifier omitted because of its limit for each epoch",
    "stretches_shorter_than_a_window": "Contiguous audio segments shorter than the one-second analysis window",
    "windows_of_known_background": "Audio windows that a custom model suppressed as background",
}

OUTPUT_COUNTS = {
    "delivered": "Messages delivered, or records written",
    "failures": "Failed attempts",
    "lost": "Items that were rejected, expired, damaged or beyond the queue's limit",
    "health_dropped": "A sink's `health` messages that were replaced by a newer one or not sent",
    "published_before_stored": "Alerts that were published before `history` had committed them",
    "damaged_rows": "Rows of `history` that could not be read at start-up",
    "damaged_files": "Damaged `outbox` or `permanent_emitters` files that were renamed and replaced",
    "removed": "Directories of `evidence` removed by the size or age limit",
    "frames_not_saved": "Frames of an alert that `evidence` omitted, mainly because of its limits on size",
    "alerts_without_samples": "Alerts for which `evidence` had no samples to save",
}

NODE_COUNTS = {
    "frames_beyond_the_limit_of_alerts": "Frames whose serial number or address exceeded the limit on open alerts",
    "unknown_links_under_another_label": "`unknown_link` detections whose emitter was already alerting under a label",
    "unknown_links_from_permanent_emitters": "`unknown_link` detections of emitters that are always present",
    "permanent_emitter_candidates_evicted": "Unknown emitters whose learning was abandoned at the limit on candidates",
    "emitter_rows_evicted": "Rows removed from the full emitter table, the least recently measured first",
    "log_lines_lost": "Log lines dropped because standard error was not being read",
}
