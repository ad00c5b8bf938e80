#!/bin/sh
# Usage: examples/curl.sh [URL]
set -eu
url=${1:-http://127.0.0.1:8080}

curl -sS --fail-with-body "$url/completion" \
    -d '{"prompt": "The capital of France is", "n_predict": 8, "temperature": 0, "response_fields": ["content"]}'
echo
curl -sS --fail-with-body "$url/tokenize" -d '{"content": "Hello, world", "with_pieces": true}'
echo
