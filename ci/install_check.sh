#!/usr/bin/env bash
# Installs from a wheel and from a git URL, and uses each outside the checkout. Without a compiler the install must fail.
# The arguments are the Python that installs and the one that builds the wheel, which serves every supported version.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"${1:-python3}" -m venv venv
pip="venv/bin/python -m pip --quiet"
export XT_CACHE_DIR="$scratch/cache"

cat > use.py <<'PYTHON'
import importlib.util, sys, warnings
import xtensor as xt

assert "site-packages" in xt.__file__ and importlib.util.find_spec("jax") is None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert xt.jit(xt.grad(lambda x: xt.sum(x * x)))(xt.asarray([1.0, 2.0])).tolist() == [2, 4]
    assert xt.sort(xt.asarray([2.0, 1.0])).tolist() == [1, 2]
    assert xt.linalg.det(xt.eye(2)).item() == 1
    doubled = (xt.asarray([2.0**-140], device="cpu") * 2).item()
x, first = xt.ones(2), xt.jit(lambda xs: xs[0])
first([x])
references = sys.getrefcount(None)
for _ in range(1000):
    first([x])
assert sys.getrefcount(None) > references - 500, "each call drops a reference to None"
assert doubled == 2.0**-139 and not caught, caught
PYTHON

git clone --quiet "$checkout" source
$pip --python "${2:-python3}" wheel --no-deps --wheel-dir wheels ./source
$pip install wheels/*.whl
venv/bin/python use.py
venv/bin/xtensor doctor
$pip install pytest
echo "def test_plugin(xt_device): assert str(xt_device).startswith('cpu')" > test_plugin.py
venv/bin/python -m pytest -q --xt-devices cpu test_plugin.py

$pip install --force-reinstall --no-deps "git+file://$checkout"
venv/bin/python use.py

if CC=false CXX=false $pip install --force-reinstall --no-deps --no-cache-dir "git+file://$checkout" 2>refusal; then
  exit 1
fi
grep --quiet "apt install g++" refusal
