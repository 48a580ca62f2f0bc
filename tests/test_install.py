"""Installs that lack something. Those that compile the kernels take minutes, and are in `.ci/installs`."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from routes import needs_extension

ROOT = Path(__file__).parents[1]
LIBRARY = f"soag_kernels/_C{sysconfig.get_config_var('EXT_SUFFIX')}"
TWO_CALLS = """
import warnings, torch, soag_kernels
from soag_kernels.testing import assert_accurate, reference_of, results

warnings.simplefilter("always")
layer = soag_kernels.FusedSoAG(8, 16)
for side in (3, 9):
    x, dy = torch.randn(2, 2, 8, side, side)
    assert_accurate(results(layer, x, dy), results(reference_of(layer), x.double(), dy), torch.float32)
print(soag_kernels.explain(layer, x).backend)
"""


def python(folder, *arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def sources(tmp_path):
    for folder in ("soag_kernels", "python", "csrc"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def build(sources, hook, **variables):
    python(sources, "-c", f"from setuptools import build_meta; build_meta.{hook}('dist')", **variables)
    return zipfile.ZipFile(next(sources.glob("dist/*.whl")))


def test_without_a_compiler_the_wheel_works_and_says_once_what_runs(sources, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    with build(sources, "build_wheel", CXX="no-such-compiler") as wheel:
        wheel.extractall(site)
    assert all((site / package / "py.typed").exists() for package in ("soag_kernels", "soag_net"))
    # -S leaves out an editable install's import hook, which would find the checkout's extension.
    done = python(site, "-S", "-c", TWO_CALLS, PYTHONPATH=os.pathsep.join(sys.path))
    assert done.stdout.strip() == "aten"
    assert done.stderr.count("Warning: soag_kernels runs torch's operators") == 1


def test_a_failed_build_leaves_no_older_library_in_an_editable_install(sources):
    (sources / LIBRARY).touch()
    build(sources, "build_editable", CXX="false").close()
    assert not (sources / LIBRARY).exists()


def test_a_failed_build_leaves_no_older_library_to_be_packaged(sources):
    older = sources / "built" / LIBRARY
    older.parent.mkdir(parents=True)
    older.touch()
    python(sources, "setup.py", "build_ext", "--build-lib=built", CXX="false")
    assert not older.exists()


def test_windows_skips_the_extension(sources):
    program = (
        "import runpy, sys, ninja, pybind11, setuptools.command.build_ext;"
        "sys.platform = 'win32'; runpy.run_path('setup.py')"
    )
    assert "Windows" in python(sources, "-c", program, "build_ext").stderr
    assert not list(sources.rglob("build.ninja"))


@needs_extension
def test_the_cpu_kernels_run_silently_without_triton():
    done = python(ROOT, "-c", f"import sys; sys.modules['triton'] = None\n{TWO_CALLS}")
    assert (done.stdout.strip(), done.stderr) == ("cpu", "")
