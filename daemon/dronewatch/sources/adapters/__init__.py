"""Bluetooth and Wi-Fi adapters, which deliver packets and never transmit."""
