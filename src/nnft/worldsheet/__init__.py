"""Two-dimensional conformal field theories and strings, measured from networks."""
