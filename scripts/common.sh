# shellcheck shell=bash
# What the scripts share: installing what is missing, and building into build/.
# Sourcing it moves to the root of the checkout.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

readonly CUDNN_FRONTEND_VERSION=1.18.0
# shellcheck source=scripts/conda.sh
. scripts/conda.sh
missing=()
conda_options=()

# need_program PROGRAM [PACKAGE]
need_program() {
  PATH=$PATH:/usr/sbin:/sbin command -v "$1" >/dev/null || missing+=("${2:-$1}")
}

# need_header HEADER PACKAGE: looks where the compiler and CMake will, modules and conda included.
need_header() {
  local prefix prefixes
  IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}:${CONDA_PREFIX:-}:/usr/local:/usr"
  for prefix in "${prefixes[@]}"; do
    if [ -n "$prefix" ] && compgen -G "$prefix/include/$1" >/dev/null; then return; fi
  done
  echo "#include <$1>" | "${CXX:-c++}" -std=c++20 -x c++ -E - >/dev/null 2>&1 || missing+=("$2")
}

# Installs what is missing from Debian's packages; fails where that cannot be done.
install_with_apt() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  command -v apt-get >/dev/null || return 1
  if [ "$(id -u)" != 0 ]; then
    # Clusters report a refused sudo, so only those in its group are asked for a password.
    command -v sudo >/dev/null && [[ " $(id -nG) " =~ \ (sudo|admin|wheel)\  ]] || return 1
    as_root=(sudo "${as_root[@]}")
  fi
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq || true
  # Debian 12's default Boost is older than Boost.Process v2; later releases have no 1.81.
  apt-cache show libboost1.81-dev >/dev/null 2>&1 ||
    missing=("${missing[@]/libboost1.81-dev/libboost-dev}")
  "${as_root[@]}" apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Installs what the need_ functions have found missing. A checkout that has taken the route without
# root stays on it, and PARORCH_DEPS=conda asks for it.
install_missing() {
  if [ "${PARORCH_DEPS:-}" = conda ] || [ -e "$CONDA_FOLDER/packages" ]; then
    use_conda
  elif [ ${#missing[@]} -gt 0 ]; then
    if install_with_apt; then
      missing=()
    else
      echo "Debian's packages cannot be installed here: ${missing[*]}" >&2
      missing=()
      if lacks_cuda; then missing+=(CUDA-or-NCCL); fi
    fi
    need_essentials # Also after apt, since an older release's packages are too old.
    if [ ${#missing[@]} -gt 0 ]; then
      echo "Missing, or too old: ${missing[*]}" >&2
      use_conda
    fi
  fi
  missing=()
}

# Without one of these nothing can be built.
need_essentials() {
  echo '#if __GNUC__ < 12 && !__clang__
#error
#endif
#include <latch>' | "${CXX:-c++}" -std=c++20 -x c++ -E - >/dev/null 2>&1 || missing+=(g++)
  hash -r
  [[ $(cmake --version 2>&1) =~ version\ (3\.(2[4-9]|[3-9][0-9])|[4-9]) ]] || missing+=(cmake)
  command -v make >/dev/null || need_program ninja ninja-build
  need_header boost/process/v2/process.hpp libboost1.81-dev
  need_header CLI/CLI.hpp libcli11-dev
  need_header fmt/format.h libfmt-dev
  need_header hwloc.h libhwloc-dev
  need_header nlohmann/json.hpp nlohmann-json3-dev
  need_header spdlog/spdlog.h libspdlog-dev
  need_header yaml-cpp/yaml.h libyaml-cpp-dev
  need_header zlib.h zlib1g-dev
}

# With the libraries of parorch-fetch and of the CPU worker.
need_build_tools() {
  need_essentials
  compgen -G "/usr/include/*/curl/curl.h" >/dev/null || need_header curl/curl.h libcurl4-openssl-dev
  need_header openssl/evp.h libssl-dev
  need_header gloo/context.h libgloo-dev
  compgen -G "/usr/include/*/openblas_config.h" >/dev/null || need_header openblas_config.h libopenblas-dev
}

need_test_tools() {
  need_header doctest/doctest.h doctest-dev
  need_program python3
}

# NVIDIA ships cuDNN's C++ frontend, which is only headers, in a wheel.
fetch_cudnn_frontend() {
  local folder=.deps/cudnn-frontend
  if ! command -v "${CUDACXX:-nvcc}" >/dev/null || [ "${PARORCH_CUDA:-AUTO}" = OFF ] ||
    [ -e $folder/include/cudnn_frontend.h ]; then
    return
  fi
  rm -rf $folder.new
  # The headers are the same in every wheel, so any platform's will do.
  if python3 -m pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: \
    --python-version 3.11 --dest $folder.new "nvidia-cudnn-frontend==$CUDNN_FRONTEND_VERSION" &&
    python3 -m zipfile -e $folder.new/*.whl $folder.new; then
    rm -rf $folder
    mkdir $folder
    mv $folder.new/include $folder
  else
    echo "pip could not fetch cuDNN's frontend headers, so attention on the GPU will be slow." >&2
  fi
  rm -rf $folder.new
}

# For the test of make_tokens.py, which skips without them.
fetch_tokenizers() {
  PYTHONPATH=.deps/python python3 -c 'import jinja2, numpy, pyarrow; from tokenizers import trainers' \
    2>/dev/null ||
    python3 -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: \
      --upgrade --target .deps/python numpy 'tokenizers<1' jinja2 markupsafe pyarrow || true
}

# For the tests of users' own scripts, which skip without it. PyPI's PyTorch would bring 3 GB of CUDA.
fetch_pytorch() {
  local installer folder=$PWD/.deps/pytorch
  if [ -e "$folder/bin/accelerate" ]; then
    fetch_peft
    return
  fi
  if python3 -c 'import accelerate, peft, transformers' 2>/dev/null; then return; fi
  installer=$(conda_installer) || return 0
  echo "Installing PyTorch for the CPU from conda-forge into .deps/pytorch" >&2
  CONDA_PKGS_DIRS=$PWD/.deps/conda-packages "$installer" create --yes --quiet --prefix "$folder" \
    --override-channels --channel conda-forge python=3.12 'pytorch=2.*=cpu_generic*' \
    'transformers=5.17' accelerate pip >&2 || {
    echo "PyTorch could not be installed, so the tests that need it will skip." >&2
    rm -rf "$folder"
  }
  rm -rf .deps/conda-packages
  if [ -e "$folder" ]; then fetch_peft; fi
}

# Into .deps/pytorch, which has all that it depends on.
fetch_peft() {
  compgen -G ".deps/pytorch/lib/python3*/site-packages/peft" >/dev/null ||
    .deps/pytorch/bin/python3 -m pip install --quiet --disable-pip-version-check --no-deps \
      --only-binary :all: 'peft==0.22.*' || true
}

# configure [CMAKE_OPTION...]: PARORCH_CUDA=AUTO|ON|OFF in the environment is passed on.
configure() {
  local options=("${conda_options[@]}" "$@")
  fetch_cudnn_frontend
  if [ ! -e build/CMakeCache.txt ]; then
    if command -v ninja >/dev/null; then options+=(-G Ninja); fi
    if command -v ccache >/dev/null; then options+=(-DCMAKE_{CXX,CUDA}_COMPILER_LAUNCHER=ccache); fi
  fi
  if [ -n "${PARORCH_CUDA:-}" ]; then options+=("-DPARORCH_CUDA=$PARORCH_CUDA"); fi
  cmake -B build --no-warn-unused-cli "${options[@]}"
}

# The free memory, or the tightest limit of the cgroups above, as a login node sets for each user.
room_kb() {
  local group limit room
  room=$(awk '/MemAvailable/ {print $2}' /proc/meminfo)
  while read -r group; do
    while [[ $group == /sys/fs/cgroup* ]]; do
      limit=$(cat "$group/memory.max" "$group/memory.limit_in_bytes" 2>/dev/null || true)
      if [[ $limit =~ ^[0-9]{1,18}$ ]] && ((limit / 1024 < room)); then room=$((limit / 1024)); fi
      group=${group%/*}
    done
  done < <(sed -n 's|^0::|/sys/fs/cgroup|p; s|^[0-9]*:memory:|/sys/fs/cgroup/memory|p' /proc/self/cgroup)
  echo "$room"
}

# A compiler takes up to 2 GB, and a login node's many cores are not one user's to fill.
compiler_jobs() {
  local jobs room
  jobs=$(env -u OMP_NUM_THREADS OMP_THREAD_LIMIT=16 nproc)
  room=$(($(room_kb) / 2000000))
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((room < 1 ? 1 : room < jobs ? room : jobs))}"
}

build() { cmake --build build --parallel "$(compiler_jobs)"; }
