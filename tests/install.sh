#!/usr/bin/env bash
# Installs the last commit as users would, outside the checkout. Usage: install.sh PYTHON TORCH_REQUIREMENT
set -euo pipefail
python=$1 root=$(cd "$(dirname "$0")/.." && pwd) work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
export SINBASIS_CACHE=$work_directory/cache TORCH_CUDA_ARCH_LIST=9.0

# All new environments share one torch, which is too large to install six times.
"$python" -m venv base
base/bin/pip install -q "$2" build
git clone -q "$root" source
base/bin/python -m build --sdist --outdir . source >/dev/null

for cuda_home in "" "$work_directory"; do # The second value is a directory without nvcc.
  export CUDA_HOME=$cuda_home
  has_extension=False
  [[ -z $cuda_home ]] && command -v nvcc >/dev/null && has_extension=True
  rm -rf wheels
  base/bin/pip wheel -q --no-cache-dir --no-deps --wheel-dir wheels ./sinbasis-*.tar.gz
  for package in sinbasis-*.tar.gz "git+file://$root" wheels/*.whl; do
    echo "== $package, with the extension: $has_extension"
    rm -rf env run
    "$python" -m venv env
    echo "$work_directory"/base/lib/*/site-packages >"$(echo env/lib/*/site-packages)/base.pth"
    env/bin/pip install -q --no-cache-dir "$package"
    env/bin/python - <<PYTHON
import importlib.resources, importlib.util, torch, sinbasis_kernels as sk
assert "/base/" in torch.__file__, "the install replaced torch"
assert bool(importlib.util.find_spec("sinbasis_kernels._cuda")) == $has_extension
for name in ("sinbasis", "sinbasis_kernels"):
    assert importlib.resources.files(name).joinpath("py.typed").is_file()
sk.Sonic2d(2, 2)(sk.SinConv2d(1, 2, 3)(torch.randn(1, 1, 8, 8))).sum().backward()
PYTHON
    env/bin/sinbasis doctor >/dev/null
    env/bin/sinbasis profile sonic:1,4,2,8 --no-compile --rounds 2 --out run/profile >/dev/null
    # Without their extras, these commands must print the pip command that installs them.
    for command in "train --model cnn --data fringes --out run/a" "evaluate run" "predict run a --out b" \
      "export run"; do
      # shellcheck disable=SC2086
      { env/bin/sinbasis $command 2>&1 || true; } | grep -qF 'pip install ".['
    done
  done
done

echo "== train, evaluate and predict, with the train extra"
env/bin/pip install -q "${package}[train]"
env/bin/sinbasis train --model sin-cnn --data fringes --epochs 2 --out run/a
env/bin/sinbasis evaluate run/a --samples 4
env/bin/python -c "import numpy; numpy.save('a.npy', numpy.eye(32))"
env/bin/sinbasis predict run/a a.npy --out a.csv
