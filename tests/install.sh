#!/usr/bin/env bash
# Install a wheel, then the last commit, into clean environments, and run the report from each.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
export JAX_COMPILATION_CACHE_DIR=$folder/compiled

for source in wheel git; do
  "${PYTHON:-python3}" -m venv "$source"
  target=git+file://$project
  if [ "$source" = wheel ]; then
    wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist "$project"
    target=$(echo dist/nnft-*.whl)
  fi
  "$source/bin/pip" install --quiet "$target"
  "$source/bin/python" -c 'import importlib.util as u; assert not u.find_spec("torch")'
  "$source/bin/nnft" report --out "$source.html" > "$source.txt"
  grep -q "data:image" "$source.html"
  echo "$source: $(head -n 1 "$source.txt")"
done
