"""LoRa control links whose packets are under the noise."""
