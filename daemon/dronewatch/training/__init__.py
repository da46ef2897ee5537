"""Fitting and exporting models. The daemon never imports this."""
