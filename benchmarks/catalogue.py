"""Every workload, by group."""

from benchmarks import gpu, large, many

GROUPS = {
    "large": large.LARGE,
    "large-other": large.OTHER,
    "scaling": large.SCALING,
    "many": many.MANY,
    "many-other": many.OTHER,
    "gpu": gpu.GPU,
}
WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}
