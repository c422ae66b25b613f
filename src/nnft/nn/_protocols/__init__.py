"""The three protocols of a layer: finite, limit and fluctuation. `Layer` joins them."""
