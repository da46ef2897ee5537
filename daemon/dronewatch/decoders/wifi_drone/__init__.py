"""Drones that are Wi-Fi access points, recognised by their network name and address prefix."""
