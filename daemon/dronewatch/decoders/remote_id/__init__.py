"""Broadcast Remote ID, from Bluetooth and Wi-Fi. None of it is authenticated."""
