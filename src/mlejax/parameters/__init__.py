"""Parameter declarations, and their flat layout."""
