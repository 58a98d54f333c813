"""The package as a user gets it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import mte

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_help_does_not_import_torch():
    code = "import sys, mte.cli.main; print({'torch', 'numpy', 'pydantic'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).strip() == "set()"


def test_the_version_is_the_installed_one():
    assert run(sys.executable, "-m", "mte", "--version") == f"mte {version('mte-pretrain')}\n"


@pytest.mark.parametrize("name", mte.__all__)
def test_public_names_resolve(name):
    assert getattr(mte, name).__name__ == name
    assert name in dir(mte)


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("mte", "recipes"):
        shutil.copytree(ROOT / folder, source / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
    run(*pip, "--target", site, source)
    shutil.rmtree(source)

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "from mte.recipe.catalogue import find_recipe; print(find_recipe('demo'))"
    assert Path(run(sys.executable, "-c", where, **outside).strip()).is_relative_to(site)
    short = "train.steps=2", "train.batch_size=8", "monitor.bank=200", "monitor.queries=50"
    demo = "pretrain", "demo", *short, "report=false", "--out", "run"
    assert "raw pixels" in run(sys.executable, "-m", "mte", *demo, **outside)
