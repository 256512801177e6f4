"""NIST's nonlinear regression problems as normal likelihoods: ``python -m benchmarks.nist FOLDER``.

FOLDER holds the ``.dat`` files of NIST's Statistical Reference Datasets.
"""

import argparse
import time
import warnings

import numpy as np

import mlejax as mle
from benchmarks.nist_models import problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--starts", type=int, help="the default is mlejax's own")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", mle.FitWarning)
    print(
        "| Problem | Start | Correct digits | Iterations | Seconds | Batch |\n" + "|---" * 6 + "|"
    )
    solved = []
    for problem in problems(arguments.folder):
        for number, start in enumerate(problem.starts, 1):
            began = time.perf_counter()
            fit = problem.model.fit(
                problem.data, start={"b": start}, starts=arguments.starts or "auto"
            )
            seconds = time.perf_counter() - began
            digits = -np.log10(np.abs(fit.params["b"] / problem.certified - 1).max() + 1e-16)
            solved.append(digits >= 4 and fit.converged)
            kinds = ", ".join(found.kind for found in fit.problems)
            figures = f"{digits:.1f} | {fit.iterations} | {seconds:.2f}"
            print(f"| {problem.name} | {number} | {figures} | {kinds} |")
    print(f"\n{sum(solved)} of {len(solved)} converged to 4 certified digits")


if __name__ == "__main__":
    main()
