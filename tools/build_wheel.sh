#!/usr/bin/env bash
# Builds the sdist and a manylinux wheel into dist/ (or the folder given). Then installs
# the wheel in a new environment outside the checkout, and runs the quick start on native kernels.
#
# PYTHON names the development environment's Python, and TRIAL another script to try.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
dist=$(realpath -m "${1:-$root/dist}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
PATH=$(dirname "$python"):$PATH

"$python" -m build --no-isolation --sdist --wheel --outdir "$work/built" "$root"
# TensorFlow's library must come from the user's TensorFlow, which has loaded it already.
auditwheel repair --exclude 'libtensorflow_framework.so*' --wheel-dir "$work/repaired" \
  "$work"/built/*.whl

cd "$work"
uv venv --quiet --python "$python" venv
uv pip install --quiet --python venv repaired/*.whl scikit-learn
cp "${TRIAL:-$root/examples/quickstart.py}" trial.py
KERAS_QDQ_KERNELS=native venv/bin/python trial.py

mkdir -p "$dist"
cp -v built/*.tar.gz repaired/*.whl "$dist"
