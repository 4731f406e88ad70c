# Set-up for the scripts beside it, which source it. Each step looks first, so a second run is quick.
# System packages come from apt as root or through sudo; with neither they are unpacked in .deps.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
DEBIAN=$ROOT/.deps/debian
MESA=$ROOT/.deps/mesa
GPU_DRIVERS=$ROOT/.deps/gpu-drivers
SPIRV_TOOLS=$ROOT/.deps/spirv-tools
VENV=$ROOT/.venv
TRIPLE=$(uname -m)-linux-gnu
SWIFTSHADER=usr/lib/chromium/vk_swiftshader_icd.json
export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}

say() { echo "setup: $*" >&2; }
fail() { say "$*"; exit 1; }
quote() { echo "'${1//\'/\'\\\'\'}'"; }
exists() { compgen -G "/$1" >/dev/null || (cd "$DEBIAN" 2>/dev/null && compgen -G "$1" >/dev/null); }

find_python() {
  local name
  for name in python3 python3.{14,13,12,11}; do
    "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo "$name" && return
  done
  return 1
}

# Whether the machine has what this Debian package would bring.
has() {
  case $1 in
    python3) find_python >/dev/null ;;
    python3-pip-whl)
      [[ -x $VENV/bin/pip ]] || exists 'usr/share/python-wheels/pip-*.whl' ||
        "$(find_python)" -m ensurepip --version &>/dev/null ;;
    libvulkan1) exists "usr/lib/$TRIPLE/libvulkan.so.1" || exists 'usr/lib*/libvulkan.so.1' ;;
    libegl1) exists "usr/lib/$TRIPLE/libEGL.so.1" ;;
    spirv-tools) hash spirv-as spirv-val 2>/dev/null ;;
    chromium-common) exists "$SWIFTSHADER" || [[ -e $ROOT/.deps/no-chromium-common ]] ;;
    mesa-vulkan-drivers) exists 'usr/share/vulkan/icd.d/lvp_icd*.json' ;;
    vulkan-validationlayers) exists usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json ;;
    libvulkan-dev) exists usr/include/vulkan/vulkan.h ;;
    gcc) hash cc 2>/dev/null ;;
    g++) hash c++ 2>/dev/null ;;
    binutils) hash strip 2>/dev/null ;;
    cmake | make) hash "$1" 2>/dev/null ;;
    libc6-dev) exists usr/include/stdio.h ;;
    gcc-aarch64-linux-gnu | gcc-arm-linux-gnueabihf) hash "${1#gcc-}-gcc" 2>/dev/null ;;
    libc6-dev-arm64-cross) exists usr/aarch64-linux-gnu/include/stdio.h ;;
    libc6-dev-armhf-cross) exists usr/arm-linux-gnueabihf/include/stdio.h ;;
    gcc-mingw-w64-x86-64-win32) hash x86_64-w64-mingw32-gcc-win32 2>/dev/null ;;
  esac
}

# Let programs find what was unpacked without root.
use_unpacked() {
  [[ -d $DEBIAN && :$PATH: != *:$DEBIAN/usr/bin:* ]] || return 0
  local libraries=$DEBIAN/usr/lib/$TRIPLE:$DEBIAN/lib/$TRIPLE
  export PATH=$PATH:$DEBIAN/usr/bin
  export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export LIBRARY_PATH=$libraries${LIBRARY_PATH:+:$LIBRARY_PATH}
  export C_INCLUDE_PATH=$DEBIAN/usr/include:$DEBIAN/usr/include/$TRIPLE${C_INCLUDE_PATH:+:$C_INCLUDE_PATH}
  export CPLUS_INCLUDE_PATH=${CPLUS_INCLUDE_PATH:+$CPLUS_INCLUDE_PATH:}$DEBIAN/usr/include
  export XDG_DATA_DIRS=${XDG_DATA_DIRS:-/usr/local/share:/usr/share}:$DEBIAN/usr/share
}

unpack() {
  local archive file
  mkdir -p "$DEBIAN"
  for archive in "$@"; do dpkg -x "$archive" "$DEBIAN" && rm "$archive"; done
  # Paths that the packages spell out, and links that installing them would have made.
  for file in "$DEBIAN"/usr/share/vulkan/icd.d/*_icd.*.json; do
    [[ ! -f $file ]] || sed -i "s|\"/usr/lib/$TRIPLE/|\"|" "$file"
  done
  for file in "$DEBIAN/usr/lib/$TRIPLE"/lib[cm].so; do
    [[ ! -f $file ]] || sed -i -E "s|/usr/lib/$TRIPLE/([a-z_]+\.a)|\1|" "$file"
  done
  [[ ! -e $DEBIAN/usr/bin/g++ ]] || ln -sf g++ "$DEBIAN/usr/bin/c++"
  if [[ -e $DEBIAN/usr/bin/gcc ]]; then
    ln -sf gcc "$DEBIAN/usr/bin/cc"
    for file in lib libexec; do # The system may have some parts of gcc, which looks beside itself.
      [[ ! -d /usr/$file/gcc ]] || cp -rsn "/usr/$file/gcc" "$DEBIAN/usr/$file" 2>/dev/null || true
    done
  fi
  file=$DEBIAN/usr/lib/$TRIPLE/libvulkan.so
  [[ ! -L $file || -e $file ]] || ln -sf "/usr/lib/$TRIPLE/libvulkan.so.1" "$file"
  use_unpacked
}

# Install those of the named Debian packages that the machine lacks.
need_packages() {
  local package missing=() wanted=() become=() options=(-qq -y) private=
  [[ " $* " != *\ spirv-tools\ * ]] || need_new_spirv_tools
  for package in "$@"; do has "$package" || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  hash apt-get 2>/dev/null || fail "install what Debian calls ${missing[*]}, then run this again"
  if ((EUID == 0)); then
    say "installing with apt: ${missing[*]}"
  elif hash sudo 2>/dev/null && say "sudo is for apt: ${missing[*]}" &&
    { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
    become=(sudo)
  else
    say "no root, so unpacking in .deps/debian: ${missing[*]}"
    private=$ROOT/.deps/apt
    mkdir -p "$private"/{lists,archives}/partial
    options+=(-o "Dir::State::Lists=$private/lists" -o "Dir::Cache=$private" -o Debug::NoLocking=1)
  fi
  local apt=("${become[@]}" env DEBIAN_FRONTEND=noninteractive apt-get "${options[@]}")
  local updated=yes
  "${apt[@]}" update >&2 || { updated= && say "apt could not update every list; going on"; }
  for package in "${missing[@]}"; do
    if [[ $package != chromium-common ]]; then
      wanted+=("$package")
    elif [[ $updated && -z $("${apt[@]}" download --print-uris "$package" 2>/dev/null) ]]; then
      say "this system has no chromium-common, so lavapipe stands in for SwiftShader"
      mkdir -p "$ROOT/.deps" && touch "$ROOT/.deps/no-chromium-common"
      has mesa-vulkan-drivers || wanted+=(mesa-vulkan-drivers)
    elif [[ $private ]]; then # SwiftShader needs none of what that package depends on.
      (cd "$private/archives" && "${apt[@]}" download "$package" >&2)
    else
      wanted+=("$package")
    fi
  done
  "${apt[@]}" install --reinstall --no-install-recommends ${private:+--download-only} "${wanted[@]}" >/dev/null
  [[ -z $private ]] || unpack "$private"/archives/*.deb
}

# Make .venv hold this checkout, with the extra named if there is one, and use it.
need_venv() {
  local extra=${1:-} python wanted
  local stamp=$VENV/installed-${extra:-base}
  wanted="$ROOT $(cksum <"$ROOT/pyproject.toml")"
  if [[ ! -x $VENV/bin/python || $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    need_packages python3 python3-pip-whl
    python=$(find_python) || fail "Python 3.11 or later is needed"
    say "installing with pip in .venv: iree_spv${extra:+[$extra]}"
    if ! "$VENV/bin/pip" --version &>/dev/null; then
      "$python" -m venv --clear --without-pip "$VENV"
      "$VENV/bin/python" -m ensurepip --default-pip &>/dev/null ||
        "$VENV/bin/python" "$(find {,"$DEBIAN"}/usr/share/python-wheels -name 'pip-*.whl' 2>/dev/null |
          tail -1)/pip" install -q pip >&2
    fi
    "$VENV/bin/pip" install -q --disable-pip-version-check -e "$ROOT${extra:+[$extra]}" >&2
    echo "$wanted" >"$stamp"
  fi
  # So that the commands in .venv find what was unpacked, also outside these scripts.
  [[ ! -d $DEBIAN ]] || ln -sfn "$DEBIAN" "$VENV/vulkan"
  [[ ! -e $DEBIAN/usr/bin/spirv-as ]] || ln -sf "$DEBIAN"/usr/bin/spirv-* "$VENV/bin"
  [[ ! -e $SPIRV_TOOLS/bin/spirv-as ]] || ln -sf "$SPIRV_TOOLS"/bin/spirv-* "$VENV/bin"
  export PATH=$VENV/bin:$PATH
}

# The same, unless the Python in use already has the dependencies and the modules named next.
need_python() {
  python3 -c 'import importlib.util, sys
sys.exit(sys.version_info < (3, 11) or not all(map(importlib.util.find_spec, sys.argv[1:])))' \
    click jsonschema ml_dtypes numpy platformdirs rich vulkan "${@:2}" 2>/dev/null || need_venv "$1"
}

# Debian's lavapipe, spirv-tools and validation layer are too old for cooperative matrices.
need_new_mesa() {
  [[ ! -e $MESA/share/vulkan/icd.d || ! -x $MESA/bin/spirv-as ]] || return 0
  local packages=('mesa-lavapipe>=26' 'spirv-tools>=2026' vulkan-validation-layers)
  if hash micromamba 2>/dev/null; then
    say "installing from conda-forge in .deps/mesa: ${packages[*]}"
    rm -rf "$MESA"
    micromamba create -q -y -p "$MESA" --override-channels -c conda-forge "${packages[@]}" >&2 && return
  fi
  [[ -z ${CI:-} ]] || fail "CI needs micromamba, to install ${packages[*]}"
  say "going on without ${packages[*]}, which micromamba installs"
}

# Unpack the packages named next in a folder, from Debian 13 and its backports. apt gets a private
# state in which nothing is installed, so it fetches their C library too.
unpack_trixie() {
  local private=$1/apt keyring=/usr/share/keyrings/debian-archive-keyring.gpg mirror suite archive
  [[ -f $keyring ]] && hash apt-get 2>/dev/null || return
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 -E '/debian/?$') ||
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | grep -m1 .) || return
  mkdir -p "$private"/{lists/partial,archives/partial,parts} && touch "$private/status" || return
  for suite in trixie trixie-backports; do
    echo "deb [signed-by=$keyring] $mirror $suite main"
  done >"$private/sources.list"
  local apt=(apt-get -qq -y -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)"
    -o "Dir::Etc::SourceList=$private/sources.list" -o "Dir::Etc::SourceParts=$private/parts"
    -o "Dir::State::Lists=$private/lists" -o "Dir::State::status=$private/status"
    -o "Dir::Cache=$private")
  "${apt[@]}" update && "${apt[@]}" install --download-only --no-install-recommends \
    -t trixie-backports "${@:2}" || return
  for archive in "$private"/archives/*.deb; do dpkg -x "$archive" "$1" || return; done
  rm -r "$private"
}

# Put Debian 13's spirv-as and spirv-val in PREFIX/bin, as scripts that start them with its C library.
install_spirv_tools() {
  local home=$1/share/iree_spv/spirv-tools name
  local libraries=$home/usr/lib/$TRIPLE
  say "unpacking Debian 13's spirv-tools in $1"
  unpack_trixie "$home" spirv-tools >&2 && mkdir -p "$1/bin" || return
  for name in spirv-as spirv-val; do
    printf '#!/bin/sh\nexec %s --library-path %s %s "$@"\n' "$(quote "$libraries"/ld-linux*)" \
      "$(quote "$libraries")" "$(quote "$home/usr/bin/$name")" | install /dev/stdin "$1/bin/$name" || return
  done
}

# Debian 12's spirv-tools do not know cooperative matrices, which targets with matrix units need.
need_new_spirv_tools() {
  [[ ! -x $SPIRV_TOOLS/bin/spirv-val ]] || export PATH=$SPIRV_TOOLS/bin:$PATH
  ! spirv-as -o /dev/null - <<<'OpCapability CooperativeMatrixKHR' &>/dev/null || return 0
  if install_spirv_tools "$SPIRV_TOOLS"; then
    export PATH=$SPIRV_TOOLS/bin:$PATH
  else
    say "going on with this system's spirv-tools; matrix units need 2023.4 or later"
  fi
}

# Mesa's GPU drivers, and the shims that answer their calls to the kernel.
need_gpu_drivers() {
  [[ ! -d $GPU_DRIVERS ]] || return 0
  say "unpacking Mesa's GPU drivers in .deps/gpu-drivers"
  rm -rf "$GPU_DRIVERS.partial"
  [[ $TRIPLE == x86_64-linux-gnu ]] && unpack_trixie "$GPU_DRIVERS.partial" \
    mesa-vulkan-drivers mesa-drm-shim vulkan-validationlayers >&2 &&
    mv "$GPU_DRIVERS.partial" "$GPU_DRIVERS" && return
  rm -rf "$GPU_DRIVERS.partial"
  [[ -z ${CI:-} ]] || fail "CI needs Debian's apt on x86-64, to unpack Mesa's GPU drivers"
  say "going on without Mesa's GPU drivers, which need Debian's apt on x86-64"
}

use_unpacked
