"""Maximum likelihood on JAX."""

import jax

from mlejax.errors import FitWarning, InputError

jax.config.update("jax_enable_x64", True)

__all__ = ["FitWarning", "InputError"]
