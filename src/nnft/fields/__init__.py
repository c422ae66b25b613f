"""Field theories built from networks."""
