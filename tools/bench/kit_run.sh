#!/usr/bin/env bash
# The offline kit of iree_spv. It needs no network and no root, and installs nothing.
#   run [FLAGS]                  tools/gpu-check; see run --help
#   run spv-run|spv-tune|spv-compile|spv-opt|python [ARGUMENTS]
# PYTHON names another interpreter than python3.
set -euo pipefail
kit=$(dirname "$(readlink -f "$0")")
python=${PYTHON:-python3}
wanted=$(<"$kit/python-version")
if ! "$python" -c 'import sys, numpy; sys.exit("%d.%d" % sys.version_info[:2] != sys.argv[1])' "$wanted"; then
  echo "this kit needs Python $wanted with NumPy: set PYTHON, or pack it with another --python" >&2
  exit 2
fi

unpacked=$(mktemp -d) # Anew each time, so the kit may be read-only and a failed try leaves nothing.
trap 'rm -rf "$unpacked"' EXIT
"$python" - "$kit" "$unpacked" <<'END'
import lzma, pathlib, sys, tarfile, zipfile
kit, unpacked = map(pathlib.Path, sys.argv[1:])
for wheel in (kit / "wheels").glob("*.whl"):
    zipfile.ZipFile(wheel).extractall(unpacked / "site")
(unpacked / "models").mkdir()
with tarfile.open(fileobj=lzma.open(kit / "models.tar.xz"), mode="r|") as models:  # xz may be absent.
    for file in models:
        (unpacked / "models" / file.name).write_bytes(models.extractfile(file).read())
END
tar -xf "$kit/native.tar.gz" --no-same-owner -C "$unpacked"
export PATH=$unpacked/spirv-tools/bin:$PATH
export LD_LIBRARY_PATH=$unpacked/loaders${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PYTHONPATH=$kit/project:$unpacked/site${PYTHONPATH:+:$PYTHONPATH}
export GPU_CHECK_MODELS=$unpacked/models
export PYTHONSAFEPATH=1 # A checkout in the current folder must not stand in for the kit's.

case ${1:-} in
  python) "$python" "${@:2}" ;;
  spv-run | spv-tune | spv-compile | spv-opt) "$python" -m "iree_spv.cli.${1#spv-}" "${@:2}" ;;
  *) "$python" -m tools.bench.gpu_check "$@" ;;
esac
