#!/usr/bin/env bash
# Builds the sdist, and from it a manylinux wheel, into dist/ (or the folder given). Then installs
# the wheel in a new environment outside the checkout, and runs the quick start on native kernels.
#
# Run it with the development environment's tools: PYTHON defaults to .venv/bin/python.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
dist=$(realpath -m "${1:-$root/dist}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
PATH=$(dirname "$python"):$PATH

# A path-independent compile lets ccache, where installed, serve this build from earlier ones.
CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1 TMPDIR=$work \
  "$python" -m build --no-isolation --outdir "$work/built" "$root"
# TensorFlow's library must come from the user's TensorFlow, which has loaded it already.
auditwheel repair --exclude 'libtensorflow_framework.so*' --wheel-dir "$work/repaired" \
  "$work"/built/*.whl

cd "$work"
uv venv --quiet --python "$python" venv
uv pip install --quiet --python venv repaired/*.whl scikit-learn
cp "$root/examples/quickstart.py" .
KERAS_QDQ_KERNELS=native venv/bin/python quickstart.py

mkdir -p "$dist"
cp -v built/*.tar.gz repaired/*.whl "$dist"
