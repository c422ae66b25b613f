"""Layers with a few parameters for each channel, which never mix channels."""
