"""How often a fit from a naive start, in random units, is right, flagged or silently wrong.

To look into one fit::

    from benchmarks.study.cases import make_case
    from benchmarks.study.contenders import fit_with_mlejax
    from benchmarks.study.reference import best_maximum

    case = make_case("gev", seed=7)
    print(fit_with_mlejax(case, verbose=True), best_maximum(case))
"""
