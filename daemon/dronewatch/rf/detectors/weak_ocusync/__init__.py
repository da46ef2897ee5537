"""DJI OcuSync video under the noise, detected by its cyclic prefixes and its Zadoff-Chu reference symbols."""
