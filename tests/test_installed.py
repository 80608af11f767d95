"""Fresh interpreters, started as users start them, on a copy of megamm installed outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from megamm.commands.check.local_ranks import reserved_port
from tests.support.launch import words
from tests.support.parity import BASE, expect

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "megamm", folder / "megamm", ignore=shutil.ignore_patterns("__pycache__"))
    for path in (*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md", ROOT / "LICENSE"):
        shutil.copy(path, folder)
    for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
        subprocess.run(["git", *step.split()], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, repository):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([find_uv_bin(), "build", "-q", "--python", sys.executable, "-o", folder, repository], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_package(repository, wheel):
    """pyproject.toml names the pages' templates one by one."""
    files = subprocess.check_output(["git", "ls-files", "megamm"], cwd=repository, text=True).splitlines()
    with zipfile.ZipFile(wheel) as archive:
        assert files and not set(files) - set(archive.namelist())


def install(requirement, folder):
    """The environment in which `folder` provides megamm, ahead of any other copy."""
    uv = [find_uv_bin(), "pip", "install", "--quiet", "--python", sys.executable, "--no-deps"]
    subprocess.run([*uv, "--target", folder, requirement], check=True)
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    where = [sys.executable, "-c", "import megamm; print(megamm.__file__)"]
    assert str(folder) in subprocess.check_output(where, env=environment, cwd=folder.parent, text=True)
    return environment


def assert_trained(metrics, model, data):
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    expected, _ = expect(model, data, tuple(line["samples"] for line in lines))
    assert [line["loss"] for line in lines] == pytest.approx([step.loss for step in expected], rel=1e-5)
    assert len(lines) == 4


def test_from_a_git_url_it_trains_under_plain_python(tmp_path, repository, tiny, data):
    environment = install(f"git+file://{repository}", tmp_path / "site")
    flags = words("--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--metrics-file metrics.jsonl")
    run = subprocess.run(
        [sys.executable, "-m", "pretrain_vlm", *flags, "--num-workers", "2"],
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert_trained(tmp_path / "metrics.jsonl", tiny("llava"), data)
    assert b"check" in subprocess.check_output([tmp_path / "site/bin/megamm", "--help"], env=environment)
    assert (tmp_path / "site/pretrain_draft.py").exists()


@pytest.fixture
def port():
    with reserved_port() as number:
        yield number


def test_from_a_wheel_two_torchrun_agents_train_as_one_job(tmp_path, wheel, tiny, data, port):
    environment = install(wheel, tmp_path / "site")
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}"
    flags = words("--hf-model", tiny("llava"), "--train-data-path", data, BASE, "--metrics-file metrics.jsonl")
    flags += ["--tensor-model-parallel-size", "2"]
    agents = [
        subprocess.Popen(
            [sys.executable, *words(torchrun, "--node-rank", node, "-m pretrain_vlm"), *flags],
            env=environment,
            cwd=tmp_path,
        )
        for node in range(2)
    ]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert_trained(tmp_path / "metrics.jsonl", tiny("llava"), data)
