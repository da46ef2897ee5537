"""IEEE 802.11 management frames, which carry Remote ID and the network names of Wi-Fi drones."""
