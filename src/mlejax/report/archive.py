"""The file that holds a result: a NumPy archive of arrays, with a JSON header."""

import json
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlejax.errors import InputError

FORMAT, VERSION = "mlejax", 1
Json = Any  # as `json` reads and writes it
FilePath = str | os.PathLike[str]
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError)


class Record(NamedTuple):
    """A result as plain data. docs/saving.md describes every entry."""

    header: dict[str, Json]
    arrays: dict[str, np.ndarray]


def write(record: Record, path: FilePath) -> None:
    """Replace `path` in one step, so that a reader or a crash never meets half a file."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".mlejax-{uuid.uuid4().hex}.tmp")
    text = json.dumps(record.header, allow_nan=False)
    arrays: dict[str, Json] = {"header": np.frombuffer(text.encode(), np.uint8), **record.arrays}
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no folder {target.parent}.")
    try:
        with draft.open("xb") as file:
            if target.exists():  # before anything is in it, since the old file may be private
                shutil.copymode(target, draft)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: FilePath) -> Record:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].tobytes())
                require_known_version(header, str(path))
                arrays = {name: archive[name] for name in archive.files if name != "header"}
        except InputError:
            raise
        except _DAMAGE as error:
            raise unreadable(path, error) from error
    return Record(header, arrays)


def require_known_version(header: Json, what: str) -> None:
    is_ours = isinstance(header, dict) and header.get("format") == FORMAT
    if not is_ours or not isinstance(header.get("version"), int):
        raise unreadable(what, "its header is not that of a fit")
    if header["version"] > VERSION:
        raise InputError(
            f"{what} was saved by a newer mlejax, in format version {header['version']}, and this "
            f"one reads up to version {VERSION}. Upgrade mlejax to load it."
        )


def unreadable(path: FilePath, cause: object) -> InputError:
    return InputError(
        f"Cannot load {path}: it is truncated or damaged, or was not written by `save` "
        f"({cause}). Copy it again from where it was saved, or fit and save again."
    )
