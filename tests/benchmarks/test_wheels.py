"""How `make gpu` uses the gathered wheels."""

import zipfile

import pytest

from benchmarks.gpu.wheels import unpack_missing


def write_wheel(folder, package, tags="py3-none-any"):
    with zipfile.ZipFile(folder / f"{package}-1.0-{tags}.whl", "w") as wheel:
        wheel.writestr(f"{package}/__init__.py", "")


def test_only_packages_that_the_machine_lacks_are_unpacked(tmp_path):
    write_wheel(tmp_path, "absent_package")
    write_wheel(tmp_path, "megatron_core", "cp27-cp27m-win32")
    assert unpack_missing(tmp_path, tmp_path / "target") == ["absent-package"]
    assert [path.name for path in (tmp_path / "target").iterdir()] == ["absent_package"]


def test_a_wheel_for_another_python_is_refused(tmp_path):
    write_wheel(tmp_path, "absent_package", "cp27-cp27m-manylinux2014_x86_64")
    with pytest.raises(SystemExit, match="--python-version"):
        unpack_missing(tmp_path, tmp_path / "target")
