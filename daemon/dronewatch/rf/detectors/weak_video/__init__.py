"""Analog video under the noise."""
