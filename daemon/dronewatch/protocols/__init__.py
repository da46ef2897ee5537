"""Constants, channel plans and checksums that sources, demodulators, decoders and outputs share."""
