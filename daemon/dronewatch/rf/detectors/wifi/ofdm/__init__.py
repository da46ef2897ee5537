"""The receiver of 802.11 OFDM frames at 6 to 24 Mb/s."""
