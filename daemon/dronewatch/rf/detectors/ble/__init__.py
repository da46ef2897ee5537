"""Remote ID in Bluetooth LE advertisements, on the 1M and Coded physical layers."""
