#!/bin/sh
# Install the clients that the server's tests call it with. Their pins conflict with ours, so they get an environment
# of their own, in the folder `clients` of the project's. uv installs them in seconds, where pip takes minutes.
#
# Usage: scripts/install_test_clients.sh [PYTHON]
set -eu

python=${1:-.venv/bin/python}
folder=$("$python" -c 'import sys; print(sys.prefix)')/clients

"$python" -m venv --without-pip "$folder"
"$python" -m pip --python "$folder/bin/python" install -q uv
"$folder/bin/uv" pip install -q --python "$folder/bin/python" \
    "tritonclient[http]>=2.50,<3" \
    "kserve>=0.21,<1" \
    "langchain-cohere>=0.6,<1" "langchain-openai>=1,<2" \
    "haystack-ai>=3,<4" "cohere-haystack>=11,<12" "jina-haystack>=2,<3" \
    "llama-index-embeddings-openai>=0.8,<1" \
    "llama-index-postprocessor-cohere-rerank>=0.10,<1" "llama-index-postprocessor-jinaai-rerank>=0.6,<1"
