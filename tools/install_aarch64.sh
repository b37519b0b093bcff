#!/usr/bin/env bash
# Unpacks Debian's Python for 64-bit ARM into a folder, with the releases of LiteRT, ONNX Runtime
# and NumPy that $PYTHON has. The tests in tests/arm run it under QEMU. It changes nothing else.
set -euo pipefail
root=$(realpath -m "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

mkdir -p "$root" "$scratch"/{lists,archives}/partial
touch "$scratch/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o APT::Sandbox::User=root
  -o Dir::State::Lists="$scratch/lists" -o Dir::State::status="$scratch/status"
  -o Dir::Cache="$scratch" -o Debug::NoLocking=1)
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
for package in "$scratch"/archives/*.deb; do dpkg -x "$package" "$root"; done

version=$(readlink "$root/usr/bin/python3")
mapfile -t packages < <("$PYTHON" -m pip list --format=freeze | grep -E '^(ai-edge-litert|onnxruntime|numpy)==')
"$PYTHON" -m pip install -q --upgrade --target "$root/site" --no-compile --only-binary :all: \
  --python-version "${version#python}" --platform=manylinux{2014,_2_27,_2_28,_2_34}_aarch64 \
  "${packages[@]}"
