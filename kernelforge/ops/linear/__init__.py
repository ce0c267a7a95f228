"""Products with a layer's weights, for the few rows of a decode step."""
