"""How signals, their correlations and gradients change with depth, in any architecture."""
