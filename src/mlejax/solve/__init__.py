"""Climbing to a maximum, and checking that it is one. Everything here takes a batch."""
