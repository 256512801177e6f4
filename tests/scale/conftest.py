import jax
import jax.numpy as jnp
import pytest

import mlejax as mle
from mlejax.compile.xla import Compiled
from mlejax.objective import devices, memory


@pytest.fixture
def little_memory(monkeypatch, card):
    """Shrinks the card. The function returns a list, which gets the bytes that each call takes."""

    def shrink(room=2**30, piece=2**27, failing_above=2**60):
        taken, plain = [], Compiled.__call__

        def call(kernel, *arguments):
            leaves = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
            if any(card in leaf.devices() for leaf in leaves):
                taken.append(kernel.working_bytes(*arguments))
                if taken[-1] > failing_above:
                    with jax.default_device("cpu"):  # a GPU would wait for memory to come free
                        jnp.ones(2**50).block_until_ready()
            return plain(kernel, *arguments)

        monkeypatch.setattr(Compiled, "__call__", call)
        monkeypatch.setattr(memory, "_MOST_WORKING_BYTES", room)
        monkeypatch.setattr(devices, "_PIECE_BYTES", (piece, piece))
        return taken

    mle.free_device_memory()
    yield shrink
    mle.free_device_memory()
