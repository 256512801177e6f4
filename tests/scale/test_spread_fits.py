"""Fits on four CPU devices, and on two processes that talk over the loopback interface."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

CHECKS = Path(__file__).with_name("spread_checks.py")
PATIENCE = 240  # seconds, after which a process is taken to hang


def run(folder, *argument_lists):
    """Each process's exit status, output and errors."""
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    logs = [(folder / f"{i}.out", folder / f"{i}.err") for i in range(len(argument_lists))]
    with ExitStack() as stack:
        processes = []
        for arguments, paths in zip(argument_lists, logs, strict=True):
            out, err = (stack.enter_context(path.open("w")) for path in paths)
            command = [sys.executable, CHECKS, *arguments]
            on_cpu = environment | {"JAX_PLATFORMS": "cpu"}
            processes.append(subprocess.Popen(command, stdout=out, stderr=err, env=on_cpu))
            stack.callback(processes[-1].kill)
        statuses = [process.wait(PATIENCE) for process in processes]
    return statuses, *([path.read_text() for path in paths] for paths in zip(*logs, strict=True))


def run_pair(folder, *names):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    return run(folder, [address, "0", *names], [address, "1", *names])


def test_four_devices(tmp_path):
    statuses, _, errors = run(tmp_path, [])
    assert statuses == [0], errors[0]


def test_two_processes_agree_with_one_and_with_each_other(tmp_path):
    statuses, outputs, errors = run_pair(tmp_path, "local_rows", "global_arrays")
    assert statuses == [0, 0], "\n".join(errors)
    assert outputs[0].splitlines()[-1] == outputs[1].splitlines()[-1]


def test_processes_that_round_differently_stay_in_step_and_share_batches(tmp_path):
    statuses, outputs, errors = run_pair(tmp_path, "other_rounding", "batches")
    assert statuses == [0, 0], "\n".join(errors)
    assert outputs[0].splitlines()[-2:] == outputs[1].splitlines()[-2:]


def test_an_error_in_one_process_is_raised_in_both(tmp_path):
    statuses, _, errors = run_pair(tmp_path, "refusals")
    assert statuses == [0, 0], "\n".join(errors)


def test_a_dead_peer_ends_the_job(tmp_path):
    statuses, _, errors = run_pair(tmp_path, "dead_peer")
    assert statuses[1] == 3, errors[1]
    assert statuses[0] != 0
