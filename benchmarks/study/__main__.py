"""Count right, flagged and silently wrong fits from naive starts in random units."""

import argparse
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec

from benchmarks.report import describe_machine
from benchmarks.study.contenders import CONTENDERS
from benchmarks.study.families import FAMILIES
from benchmarks.study.judge import FALSE_ALARM, OUTCOMES, WRONG, Verdict, study_family


def table_row(label: str, verdicts: list[Verdict], contenders: list[str]) -> str:
    counts = Counter((verdict.contender, verdict.outcome) for verdict in verdicts)
    cells = [" / ".join(str(counts[name, outcome]) for outcome in OUTCOMES) for name in contenders]
    return f"| {label} | {len(verdicts) // len(contenders)} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--fits", type=int, default=2400, help="in all, shared among the families")
    parser.add_argument("--only", choices=CONTENDERS)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--show", action="store_true", help="list each failure of mlejax")
    options = parser.parse_args()

    wanted = [options.only] if options.only else list(CONTENDERS)
    contenders = [name for name in wanted if find_spec(name)]
    print(describe_machine(with_card=False))
    for name in wanted:
        if name not in contenders:
            print(f"{name} is not installed.")
    if not contenders:
        return

    print(f"\nEach cell counts: {' / '.join(OUTCOMES)}.\n")
    print(f"| Family | Fits | {' | '.join(contenders)} |\n|---|--:|{'--:|' * len(contenders)}")
    fits = -(-options.fits // len(options.families))
    study = partial(study_family, fits=fits, contenders=contenders)
    verdicts = []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for name, found in zip(options.families, pool.map(study, options.families), strict=True):
            print(table_row(name, found, contenders), flush=True)
            verdicts += found
    print(table_row("**all**", verdicts, contenders), end="\n\n")

    for contender, family, seed, outcome, reason in verdicts:
        if options.show and contender == "mlejax" and outcome in (FALSE_ALARM, WRONG):
            print(f"- make_case({family!r}, {seed}): {outcome}: {reason}")


if __name__ == "__main__":
    main()
