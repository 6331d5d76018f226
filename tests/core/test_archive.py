import os

import numpy as np
import pytest

from logdens.core.archive import read_archive, write_archive
from logdens.core.errors import DataError


@pytest.fixture
def archive_path(tmp_path):
    write_archive(tmp_path / "old", "thing", 1, {"n": np.int64(3)}, {"x": np.arange(5.0)})
    return tmp_path / "old"


def test_round_trip_preserves_names_and_dtypes(tmp_path):
    names = ["file", "allow_pickle", "header", "a/b", "../c", "x.npy", "", "X", "x", "λ²", "nul\0"]
    arrays = {name: np.arange(3).astype(dtype) for name, dtype in zip(names, "?bilfd?bilf", strict=True)}
    write_archive(tmp_path / "all.npz", "thing", 2, ["λ", None, np.inf], arrays)
    contents, loaded = read_archive(str(tmp_path / "all.npz"), "thing", 3)
    assert (contents, list(loaded)) == (["λ", None, np.inf], names)
    for name in names:
        np.testing.assert_array_equal(loaded[name], arrays[name], strict=True)


@pytest.mark.parametrize("step", ["numpy.savez", "os.fsync", "os.replace"])
def test_interrupted_write_preserves_old_file(archive_path, monkeypatch, step):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    before = archive_path.read_bytes()
    monkeypatch.setattr(step, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_archive(archive_path, "thing", 1, None, {"x": np.ones(9)})
    assert archive_path.read_bytes() == before
    assert os.listdir(archive_path.parent) == ["old"]


def test_object_arrays_are_not_pickled(archive_path):
    with pytest.raises(ValueError, match="allow_pickle"):
        write_archive(archive_path, "thing", 1, None, {"x": np.array([{}])})
    with open(archive_path, "wb") as file:
        np.savez(file, header=np.array([{}]))
    with pytest.raises(DataError, match="not a logdens thing"):
        read_archive(archive_path, "thing", 1)


def test_overwrite_preserves_permissions_and_symlinks(archive_path):
    archive_path.chmod(0o640)
    link = archive_path.with_name("link")
    link.symlink_to(archive_path)
    write_archive(link, "thing", 1, "new", {})
    assert link.is_symlink()
    assert (read_archive(archive_path, "thing", 1), archive_path.stat().st_mode & 0o777) == (("new", {}), 0o640)


def test_corruption_and_truncation_are_detected(archive_path):
    original, rejected_count = archive_path.read_bytes(), 0
    for offset in range(0, len(original), 3):
        for corrupted in (
            original[:offset],
            original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :],
        ):
            archive_path.write_bytes(corrupted)
            try:
                contents, arrays = read_archive(archive_path, "thing", 1)
            except DataError as error:
                rejected_count += "damaged" in str(error)
            else:
                assert (contents, arrays["x"].tolist()) == ({"n": 3}, [0, 1, 2, 3, 4])
    assert rejected_count > len(original) / 2


def test_shortened_array_header_is_rejected(archive_path):
    write_archive(archive_path, "thing", 1, None, {"x": np.arange(90_000.0)})
    archive_path.write_bytes(archive_path.read_bytes().replace(b"(90000,)", b"(10000,)"))
    with pytest.raises(DataError, match="checksum"):
        read_archive(archive_path, "thing", 1)


def test_newer_foreign_and_missing_files_raise_specific_errors(archive_path):
    with pytest.raises(DataError, match=r"newer logdens, in format version 1.*Upgrade"):
        read_archive(archive_path, "thing", 0)
    with pytest.raises(DataError, match="contains a logdens thing, not a logdens fit"):
        read_archive(archive_path, "fit", 1)
    with pytest.raises(FileNotFoundError):
        read_archive(archive_path.with_name("none"), "thing", 1)
    with pytest.raises(FileNotFoundError, match=r"directory .* does not exist"):
        write_archive(archive_path.parent / "none" / "new", "thing", 1, None, {})
