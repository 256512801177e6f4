"""Fitting many datasets side by side."""
