"""XLA's GPU compiler without a card: what a kernel would launch, move and hold on an H100.

Import this before JAX starts. It needs JAX's CUDA plugin and NVIDIA's compiler, which
`.ci/gpu-plan` installs.
"""

import math
import os
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import nvidia
from jax.experimental import topologies

_FLAGS = f"--xla_gpu_cuda_data_dir={next(iter(nvidia.__path__))}/cu13 --xla_gpu_autotune_level=0"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_FLAGS}"
jax.config.update("jax_platforms", "cpu")

_SPECIFICATION = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 84929347584  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
}
"""
_NO_LAUNCH = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}


class Cost(NamedTuple):
    launches: int = 0
    round_trips: int = 0  # waits for the host inside a call
    traffic: int = 0  # bytes read and written in the card's memory

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        return Cost(*(a + times * b for a, b in zip(self, other, strict=True)))


class _Instruction(NamedTuple):
    size: int  # of the result, in bytes
    op: str
    operands: list[str]
    text: str


Computation = dict[str, _Instruction]


@cache
def _card() -> jax.sharding.Sharding:
    jax.devices()  # which loads the plugin
    topology = topologies.get_topology_desc(
        "h100", platform="cuda", target_config=_SPECIFICATION, topology="1x1x1"
    )
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compiled(function: Callable[..., Any], *arguments: object) -> jax.stages.Compiled:
    shapes = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=_card()), arguments
    )
    return jax.jit(function).lower(*shapes).compile()


def cost(executable: jax.stages.Compiled, loops: int, turns: int) -> Cost:
    """Of one call, in which a loop of unknown length starts so many times, for `turns` in all."""
    computations = _parsed(executable.as_text())
    unknown: list[tuple[Cost, Cost]] = []

    def of(name: str) -> Cost:
        total, body = Cost(), computations[name]
        for own in body.values():
            called = dict(re.findall(r"(body|condition|to_apply|calls)=%([\w.-]+)", own.text))
            if own.op == "while":
                test, step = of(called["condition"]), of(called["body"])
                if known := re.search(r'known_trip_count":\{"n":"(\d+)', own.text):
                    total = total.plus(test.plus(step), int(known[1]))
                else:
                    unknown.append((test.plus(Cost(round_trips=1)), step))
            elif own.op == "call":
                total = total.plus(of(called["to_apply"]))
            elif own.op == "conditional":
                raise NotImplementedError("the branch that is taken is not known")
            elif own.op not in _NO_LAUNCH:
                read = _read(own, body, computations.get(called.get("calls", ""), {}))
                total = total.plus(Cost(1, 0, read + own.size))
        return total

    total = of("ENTRY")
    if len(unknown) > 1:
        raise NotImplementedError("the turns of several loops cannot be told apart")
    for test, step in unknown:
        total = total.plus(test, loops + turns).plus(step, turns)
    return total


def _read(launch: _Instruction, body: Computation, fused: Computation) -> int:
    """Each operand counts once and whole, unless the fused code only takes pieces of it."""
    sizes = {name: body[name].size for name in launch.operands}
    for name, own in fused.items():
        if own.op == "parameter":
            operand = launch.operands[int(re.search(r"parameter\((\d+)", own.text)[1])]
            sizes[operand] = min(sizes[operand], _taken(name, fused))
    return sum(sizes.values())


def _taken(name: str, fused: Computation) -> float:
    users = {user: own for user, own in fused.items() if name in own.operands}
    sizes = (
        _taken(user, fused)
        if own.op == "bitcast"
        else own.size
        if own.op in _PARTIAL_READS and own.operands[0] == name
        else math.inf
        for user, own in users.items()
    )
    return sum(sizes) if users else math.inf


def _parsed(text: str) -> dict[str, Computation]:
    found = {}
    for entry, name, lines in re.findall(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S):
        matches = re.finditer(r"%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", lines)
        found["ENTRY" if entry else name] = {
            own[1]: _Instruction(_bytes(own[2]), own[3], re.findall(r"%([\w.-]+)", own[4]), own[0])
            for own in matches
        }
    return found


def _bytes(types: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
        for bits, shape in arrays
    )
