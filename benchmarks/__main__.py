"""Time mlejax beside its peers, from arrays to standard errors."""

import argparse
import json
import os
from pathlib import Path

from benchmarks import report
from benchmarks.catalogue import GROUPS, WORKLOADS
from benchmarks.measure import measure

STARTS_AT = {"": "", "card": ", data on the card", "host": ", from host memory"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads or groups (default: all but gpu)")
    parser.add_argument("--only", default="", help="only contenders whose name contains this")
    parser.add_argument("--scale", type=float, default=1.0, help="multiply the rows or datasets")
    parser.add_argument("--list", action="store_true", help="list the workloads and stop")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the figures")
    options = parser.parse_args()

    if options.list:
        for group, workloads in GROUPS.items():
            print(group)
            for workload in workloads:
                print(f"  {workload.name:24}{workload.title.format(workload.size)}")
        return
    names = options.names or [group for group in GROUPS if group != "gpu"]
    if unknown := [name for name in names if name not in GROUPS | WORKLOADS]:
        parser.error(f"no workload or group is called {', '.join(unknown)}; see --list")
    chosen = [workload for name in names for workload in GROUPS.get(name) or [WORKLOADS[name]]]

    # Inherited by the contenders: OpenBLAS picks its best kernels, and JAX shares the card.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    machine = report.describe_machine(with_card=any(workload.placements for workload in chosen))
    print(machine, flush=True)
    tables = []
    for workload in chosen:
        size = max(round(workload.size * options.scale), 1)
        results = measure(workload, size, options.only)
        for placement in dict.fromkeys(result.placement for result in results):
            title = workload.title.format(size) + STARTS_AT[placement]
            rows = report.records([each for each in results if each.placement == placement], size)
            print(f"\n### {workload.name}: {title}\n\n{report.table(rows)}", flush=True)
            tables.append({"workload": workload.name, "title": title, "size": size, "rows": rows})
        if options.json:
            options.json.write_text(json.dumps({"machine": machine, "tables": tables}, indent=1))


if __name__ == "__main__":
    main()
