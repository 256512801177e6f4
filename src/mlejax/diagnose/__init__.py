"""Finding out why a point is not a regular maximum, and saying so."""
