"""One versioned `.npz` file with no pickle, written atomically.

The member `header` is a JSON string: `{"format", "version", "arrays", "contents"}`. The array named `arrays[i]` is the
member `array_i`, so that a name may contain any character.
"""

import hashlib
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from logdens.core.aliases import JSONValue
from logdens.core.errors import DataError

PathLike = str | os.PathLike[str]


def write_archive(
    path: PathLike, kind: str, version: int, contents: JSONValue, arrays: Mapping[str, ArrayLike]
) -> None:
    """Write `contents` as JSON, and `arrays`, to exactly `path`. An interrupted write preserves the existing file."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(path)!r}: directory {str(target.parent)!r} does not exist.")
    header = {"format": f"logdens {kind}", "version": version, "arrays": list(arrays), "contents": contents}
    members = {f"array_{index}": np.asarray(array) for index, array in enumerate(arrays.values())}
    header_json = np.array(json.dumps(header, default=lambda value: value.tolist()))
    temporary_path = target.with_name(f"{_get_partial_prefix(target)}{uuid.uuid4().hex}.partial")
    try:
        with open(temporary_path, "xb") as file:
            np.savez(file, header=header_json, allow_pickle=False, **members)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary_path)
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_partial_files(path: PathLike) -> None:
    """Delete the temporary files of writes to `path` whose process was killed. No other may be writing to `path`."""
    target = Path(path).expanduser().resolve()
    for partial_path in target.parent.glob(f"{_get_partial_prefix(target)}*.partial"):
        partial_path.unlink(missing_ok=True)


def read_archive(path: PathLike, kind: str, version: int) -> tuple[JSONValue, dict[str, np.ndarray]]:
    """Return the contents and arrays. Raises `DataError` for corruption, another `kind` or a newer `version`."""
    with open(Path(path).expanduser(), "rb") as file:
        try:
            # NumPy reads only the length in an array's header, so a corrupt length would skip the checksum.
            if zipfile.ZipFile(file).testzip() is not None:
                raise zipfile.BadZipFile("a checksum does not match")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].item())
                _check_header(path, header, kind, version)
                return header["contents"], {name: archive[f"array_{i}"] for i, name in enumerate(header["arrays"])}
        except (DataError, MemoryError):
            raise
        except Exception as error:
            # Corrupt input can raise almost any exception type in zipfile, zlib or NumPy.
            raise create_corruption_error(path, kind, error) from error


def create_corruption_error(path: PathLike, kind: str, cause: object) -> DataError:
    """Return the error for a file whose contents are invalid."""
    return DataError(f"{str(path)!r} is damaged, or is not a logdens {kind} ({cause}). Restore it from a copy.")


def _get_partial_prefix(target: Path) -> str:
    # The name itself could make the temporary name too long.
    return f".logdens-{hashlib.blake2b(os.fsencode(target.name), digest_size=8).hexdigest()}-"


def _check_header(path: PathLike, header: JSONValue, kind: str, version: int) -> None:
    if header["format"] != f"logdens {kind}":
        raise DataError(f"{str(path)!r} contains a {header['format']}, not a logdens {kind}.")
    if header["version"] > version:
        raise DataError(
            f"{str(path)!r} was written by a newer logdens, in format version {header['version']}; this release reads "
            f"up to version {version}. Upgrade logdens to read it."
        )
