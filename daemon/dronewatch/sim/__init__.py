"""Simulated waveforms, receivers and scenes. Nothing here transmits."""
