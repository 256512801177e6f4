"""One logit fitted by all the tasks of a Slurm job, each of which holds its own rows.

Submit it with ``sbatch examples/slurm_logit.sbatch``. Outside Slurm it runs as one process.
"""

import os

import jax
import numpy as np

if "SLURM_STEP_NODELIST" in os.environ:  # started by srun
    jax.distributed.initialize()  # before anything else uses JAX

import mlejax as mle

ROWS_PER_TASK = 200_000
TRUTH = np.array([-1.0, 0.5, 0.0, 2.0])


@mle.model(beta=mle.coefficients("X"))
def logit(beta, X, y):
    eta = X @ beta
    return y * eta - jax.nn.softplus(eta)


# A real job would read its share of the files here, or stream them:
# mle.stream(paths[jax.process_index() :: jax.process_count()])
rng = np.random.default_rng(jax.process_index())
X = np.c_[np.ones(ROWS_PER_TASK), rng.normal(size=(ROWS_PER_TASK, 3))]
y = rng.logistic(size=ROWS_PER_TASK) < X @ TRUTH

# `jax.devices()` lists the devices of every task, so this is one fit on all of the rows.
fit = logit.fit(X=X, y=y, devices=jax.devices())

if jax.process_index() == 0:
    print(fit)
