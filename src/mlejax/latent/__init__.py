"""Integrals over random effects and coefficients, as differentiable JAX functions.

Arrays here have their small axes first and their long axis (rows or groups) last.
"""
