"""Keeping compiled code from one run of Python to the next."""

import os
from pathlib import Path

import jax

from mlejax.errors import InputError


def cache_compilations(folder: str | os.PathLike[str] | None = None) -> Path:
    """Store JAX's compiled code in `folder`, so that a script's later runs skip compiling.

    The default is ``mlejax`` in the user's cache folder. Whoever can write to the folder can
    run code in this process, so it is made private, and one that others can write to is refused.
    This applies to all of JAX in this process. The folder may be deleted at any time.
    """
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    path = Path(home, "mlejax") if folder is None else Path(folder).expanduser()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise InputError(
            f"Other users can write to {path}, and so could run code in this process. "
            "Choose a folder of your own, or restrict it with chmod 700."
        )
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return path
