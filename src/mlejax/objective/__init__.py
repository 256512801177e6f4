"""Turning a traced likelihood and its data into an objective."""
