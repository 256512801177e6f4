"""Large fits and a large batch on a GPU. At a small scale they also run on a CPU.

The contenders of a workload share a process, so the first call from host memory reuses what was
compiled for data on the card, and its peak memory includes the uploaded copy.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import jax_peers, models, ours
from benchmarks.large import Generator, coefficients
from benchmarks.many import simulate_spots
from benchmarks.workload import Answer, Contender, Data, Run, Workload


def regression(columns: int, draw: Callable[[Any, Any], Any]) -> Callable[[Generator, int], Data]:
    """The design of the CPU workloads, made on the card in blocks so as to leave no high peak."""

    def simulate(rng: Generator, rows: int) -> Data:
        blocks = math.gcd(rows, 256)

        def block(key: Any) -> tuple[Any, Any]:
            design_key, response_key = jax.random.split(key)
            normal = jax.random.normal(design_key, (rows // blocks, columns))
            X = (normal + math.sqrt(0.5) * normal[:, :1]).at[:, 0].set(1)
            return X, draw(response_key, X @ coefficients(columns)).astype(float)

        @jax.jit
        def generate(key: Any) -> Data:
            X, y = jax.lax.map(block, jax.random.split(key, blocks))
            return {"X": X.reshape(rows, columns), "y": y.ravel()}

        return generate(jax.random.key(rng.integers(2**31)))

    return simulate


def draw_logit(key: Any, eta: Any) -> Any:
    return jax.random.bernoulli(key, jax.nn.sigmoid(eta))


def draw_negative_binomial(key: Any, eta: Any) -> Any:
    """Dispersion 1/2, as the sum of two geometric counts: no rejection loop to compile."""
    waits = jax.random.exponential(key, (2, len(eta)))
    return jnp.floor(waits / jnp.log1p(2 / jnp.exp(eta + 1))).sum(axis=0)


def prepare_irls(data: Data) -> Run:
    import torch

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    torch.zeros(1, device=device)  # starting the device is no part of a fit

    def place(array: Any) -> Any:
        convert = torch.from_numpy if isinstance(array, np.ndarray) else torch.from_dlpack
        return convert(array).to(device)

    def run() -> Answer:
        X, y = place(data["X"]), place(data["y"])
        beta = X.new_zeros(X.shape[1])
        for _ in range(50):
            mean = torch.sigmoid(X @ beta)
            gradient = (y - mean) @ X
            information = (X * (mean * (1 - mean))[:, None]).T @ X
            step = torch.linalg.solve(information, gradient)
            beta = beta + step
            if gradient @ step < 0.1:  # at this many rows, the last step needs no check
                errors = torch.linalg.inv(information).diagonal().sqrt()
                return Answer(beta.cpu().numpy(), errors.cpu().numpy())
        raise RuntimeError("IRLS did not converge")

    return run


def large_fit(name: str, title: str, rows: int, columns: int) -> Workload:
    logit = title == "logit"
    likelihood = models.logit if logit else models.negative_binomial
    contenders = (
        ours.fit(likelihood),
        # Before the JAX peers, which never give their memory back.
        *([Contender("PyTorch IRLS", prepare_irls)] if logit else []),
        jax_peers.optimistix(likelihood, in_blocks=False),
        jax_peers.newton(likelihood),
    )
    simulate = regression(columns, draw_logit if logit else draw_negative_binomial)
    title = f"{title}, {{:,}} x {columns}"
    return Workload(name, title, rows, simulate, contenders, placements=("card", "host"))


GPU = (
    large_fit("gpu-logit", "logit", 2**24, 64),
    large_fit("gpu-logit-narrow", "logit", 2**26, 8),
    large_fit("gpu-negative-binomial", "negative binomial", 2**24, 32),
    Workload(
        "gpu-spots",
        "{:,} Gaussian spots of 5 x 5 pixels with Poisson noise",
        1_000_000,
        simulate_spots,
        (
            ours.fit_many(models.spot),
            jax_peers.vmapped_optimistix(models.spot, chunk=62_500),
            jax_peers.vmapped_optimistix(models.spot, chunk=500_000),
        ),
        placements=("host",),
    ),
)
