"""The theory of any architecture, from sampled channels: corrections, shares and flows."""
