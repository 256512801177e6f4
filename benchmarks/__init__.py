"""Speed and robustness of mlejax beside other packages. Start with `python -m benchmarks -h`."""

import jax

# The peers and the reference answers work in float64, as mlejax does.
jax.config.update("jax_enable_x64", True)
