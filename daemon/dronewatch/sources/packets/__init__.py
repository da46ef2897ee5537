"""Capture files, and conversion of the frames of files and adapters to packets."""
