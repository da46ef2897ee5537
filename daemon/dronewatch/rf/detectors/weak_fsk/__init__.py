"""Frequency-hopping FSK links under the noise."""
