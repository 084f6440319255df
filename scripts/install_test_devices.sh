#!/bin/sh
# Install what the slow device tests need: onnxruntime-gpu, the WebGPU provider and a software Vulkan adapter.
# They go into the environment's `devices` folder, off its import path. Needs Linux and micromamba.
#
# Usage: scripts/install_test_devices.sh [PYTHON]
set -eu

python=${1:-.venv/bin/python}
folder=$("$python" -c 'import sys; print(sys.prefix)')/devices
release=$("$python" -c 'from importlib.metadata import version; print(version("onnxruntime"))')

"$python" -m pip install -q --upgrade --no-deps --target "$folder/gpu" "onnxruntime-gpu==$release"
"$python" -m pip install -q --upgrade --no-deps --target "$folder/webgpu" "onnxruntime-ep-webgpu>=0.4,<1"
# Debian 12's lavapipe is too old for the provider.
test -d "$folder/vulkan" || micromamba create -q -y -p "$folder/vulkan" -c conda-forge mesa-lavapipe libvulkan-loader
