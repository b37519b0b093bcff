"""Installs the package as users do, each time into a new environment outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from test_docs import samples

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv"]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("installation"),  # One worker builds the wheel, and starts at once.
    pytest.mark.skipif(sys.platform != "linux", reason="the native kernels need Linux"),
]

EXACT = "against predict: all outputs have the same bits"
WARNING = "RuntimeWarning: keras_qdq"
TRIAL = """
import json, keras_qdq as qdq, tensorflow as tf
from keras_qdq.ops._library import build_info
y = qdq.ops.fake_quantize([0.4, 2.6], 1.0, 0, quant_min=0, quant_max=7)
print(json.dumps({**build_info(), "running": tf.__version__, "y": y.numpy().tolist()}))
"""


def run(*command, cwd, **variables):
    ignored = ("KERAS_QDQ_KERNELS", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "VIRTUAL_ENV")
    environment = {name: value for name, value in os.environ.items() if name not in ignored}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def install_and_try(folder, *requirements, **variables):
    """Returns `build_info()` and the warnings, after checking that an op gives the right values."""
    run(*UV, "venv", "--python", sys.executable, "venv", cwd=folder)
    run(*UV, "pip", "install", "--python", "venv", *requirements, cwd=folder, **variables)
    trial = run(folder / "venv/bin/python", "-c", TRIAL, cwd=folder)
    info = json.loads(trial.stdout)
    assert info["y"] == [0, 3]
    return info, trial.stderr


@pytest.fixture(scope="module")
def readme_script(tmp_path_factory):
    """The README's samples, which end with a verified export to C."""
    script = tmp_path_factory.mktemp("readme") / "readme.py"
    check = "assert 'model_run(' in open('model.h').read()"
    script.write_text("\n".join([*samples(ROOT / "README.md"), check]))
    return script


@pytest.fixture(scope="module")
def dist(tmp_path_factory, readme_script):
    """What the wheel script makes. It has run the README's samples on the wheel's kernels."""
    folder = tmp_path_factory.mktemp("dist")
    variables = {"PYTHON": sys.executable, "TRIAL": str(readme_script)}
    done = run(ROOT / "tools/build_wheel.sh", folder, cwd=folder, **variables)
    assert done.stdout.count(EXACT) == 2
    return folder


def test_the_wheel_suits_any_python_and_leaves_tensorflow_out(dist):
    (wheel,) = dist.glob("*.whl")
    assert "-py3-none-manylinux" in wheel.name
    names = run(sys.executable, "-m", "zipfile", "-l", wheel, cwd=dist).stdout
    assert "keras_qdq/py.typed" in names
    assert "keras_qdq/_export/c/kernels/convolution.c" in names
    assert "keras_qdq/lib/libkeras_qdq_cpu.so" in names
    assert "libtensorflow" not in names


def test_the_wheel_works_beside_an_older_tensorflow(dist, tmp_path):
    info, log = install_and_try(tmp_path, *dist.glob("*.whl"), "tensorflow==2.21.*")
    assert info["running"].startswith("2.21.")
    assert not info["native"]
    assert log.count(WARNING) == 1
    assert "built for TensorFlow 2.22" in log
    assert "pip install" in log


def test_the_sdist_installs_without_a_compiler(dist, tmp_path):
    info, log = install_and_try(
        tmp_path,
        *dist.glob("*.tar.gz"),
        CXX=str(tmp_path / "missing"),
        CC=str(tmp_path / "missing"),
    )
    assert not info["native"]
    assert log.count(WARNING) == 1
    assert "were not compiled" in log
    assert "install a C++17 compiler" in log


ONLY_ON_REQUEST = pytest.mark.skipif(
    not os.environ.get("KERAS_QDQ_TEST_ALL_INSTALLS"),
    reason="it compiles the kernels again; set KERAS_QDQ_TEST_ALL_INSTALLS=1 to run it",
)


@pytest.mark.parametrize("source", ["folder", pytest.param("git", marks=ONLY_ON_REQUEST)])
def test_plain_pip_gives_native_kernels_even_if_nvcc_is_broken(source, readme_script, tmp_path):
    """uv would not do here: it isolates a build in another way."""
    (folder,) = re.findall(r"run `pip install (\S+)`", (ROOT / "README.md").read_text())
    requirement = folder if source == "folder" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    pip, python = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/python"
    variables = {"CUDACXX": shutil.which("false"), "PIP_COMPILE": "0"}  # Bytecode takes minutes.
    run(pip, "install", requirement, "scikit-learn", cwd=ROOT, **variables)
    trial = run(python, "-c", TRIAL, cwd=tmp_path)
    info = json.loads(trial.stdout)
    assert info["native"] and info["y"] == [0, 3] and WARNING not in trial.stderr
    assert not info["cuda"]
    done = run(python, readme_script, cwd=tmp_path, KERAS_QDQ_KERNELS="native")
    assert done.stdout.count(EXACT) == 2
