# shellcheck shell=bash
# The route without root: a compiler and the libraries from conda-forge, in .deps/conda. What is
# built with them needs only glibc 2.28. The site's CUDA, NCCL and cuDNN are used where it has them,
# since they know its driver and its network.

readonly CONDA_FOLDER=$PWD/.deps/conda
readonly SITE_FOLDER=$PWD/.deps/site
# The last of CUDA 12, which runs on any driver from 525 on.
readonly CONDA_CUDA_VERSION=12.9
readonly CONDA_GLIBC=2.28

# site_file NAME SUBFOLDERS...: prints where the loaded modules or the system have it.
site_file() {
  local folder sub folders=()
  for folder in "${NCCL_ROOT:-}" "${NCCL_HOME:-}" "${CUDNN_ROOT:-}" "${CUDNN_HOME:-}" \
    "${CUDNN_PATH:-}" "${EBROOTNCCL:-}" "${EBROOTCUDNN:-}" "$(dirname "$CUDACXX")/.."; do
    [ -z "$folder" ] || folders+=("$folder")
  done
  IFS=: read -ra listed <<<"${CMAKE_PREFIX_PATH:-}:${CPATH:-}:${LD_LIBRARY_PATH:-}:/usr/local:/usr"
  for folder in "${folders[@]}" "${listed[@]}"; do
    for sub in . "${@:2}"; do
      if [ -n "$folder" ] && [ -e "$folder/$sub/$1" ]; then
        echo "$folder/$sub/$1"
        return
      fi
    done
  done
  return 1
}

# use_site NAME: hands that library to CMake. Its headers are linked into a folder of their own,
# since they may lie beside those of the system's newer glibc.
use_site() {
  local header library arch
  arch=$(uname -m)-linux-gnu
  header=$(site_file "$1.h" include "include/$arch") || return 1
  library=$(site_file "lib$1.so" lib64 lib "lib/$arch") || return 1
  mkdir -p "$SITE_FOLDER/$1"
  ln -sf "$(dirname "$header")/$1"*.h "$SITE_FOLDER/$1"
  conda_options+=("-D${1^^}_INCLUDE_DIR=$SITE_FOLDER/$1" "-D${1^^}_LIBRARY=$library")
  echo "Using the site's $library" >&2
}

# A login node has no GPU, but it has Slurm.
wants_cuda() {
  case ${PARORCH_CUDA:-AUTO} in
  ON) true ;;
  OFF) false ;;
  *) [[ -n $CUDACXX || -e /proc/driver/nvidia || -e $CONDA_FOLDER/bin/nvcc ]] || command -v sbatch >/dev/null ;;
  esac
}

# Sets CUDACXX, or empties it, and nvcc_release.
site_has_nvcc() {
  CUDACXX=$(command -v "${CUDACXX:-nvcc}" || command -v "${CUDA_HOME:-/nowhere}/bin/nvcc" || true)
  [[ $CUDACXX != "$CONDA_FOLDER"/* ]] || CUDACXX=
  [ -n "$CUDACXX" ] || return 1
  nvcc_release=$("$CUDACXX" --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
  ((nvcc_release >= 12))
}

# Whether only conda-forge could give the CUDA worker what it needs.
lacks_cuda() (
  if site_has_nvcc; then wants_cuda && ! site_file nccl.h include >/dev/null; else wants_cuda; fi
)

# Adds to `packages` what the site lacks.
choose_cuda() {
  local usable=true
  site_has_nvcc || usable=false
  wants_cuda || return 0
  if $usable; then
    echo "Using the site's $CUDACXX" >&2
    packages+=("cuda-version=$nvcc_release")
    use_site nccl || packages+=(nccl)
    use_site cudnn || packages+=(libcudnn-dev)
  else
    [ -z "$CUDACXX" ] || echo "The site's $CUDACXX is older than CUDA 12" >&2
    CUDACXX=$CONDA_FOLDER/bin/nvcc
    packages+=("cuda-version=$CONDA_CUDA_VERSION" cuda-nvcc cuda-nvrtc-dev cuda-nvtx-dev
      libcublas-dev libcudnn-dev nccl)
  fi
  export CUDACXX
}

conda_installer() { command -v micromamba || command -v mamba || command -v conda; }

# choose_toolchain [PACKAGE...]: sets `packages` to those, and to what the orchestrator is built with.
choose_toolchain() {
  local arch=aarch64
  [ "$(uname -m)" != x86_64 ] || arch=64
  # GCC 12 is the one that every nvcc from 12.0 on accepts.
  packages=("gxx_linux-$arch=12" "sysroot_linux-$arch=$CONDA_GLIBC" cmake ninja python pip
    cli11 doctest fmt libboost-devel libcurl libhwloc nlohmann_json "$@" openssl "spdlog>=1.15"
    yaml-cpp zlib)
}

# create_environment FOLDER: installs `packages`, unless the same are there.
create_environment() {
  local installer
  [ "$(cat "$1/packages" 2>/dev/null)" != "${packages[*]}" ] || return 0
  installer=$(conda_installer) || {
    echo "The dependencies come from conda-forge here, which needs micromamba, mamba or conda on" >&2
    echo "PATH. Try \`module avail conda\`, or install micromamba, which is one file." >&2
    exit 2
  }
  echo "Installing from conda-forge into ${1#"$PWD"/}: ${packages[*]}" >&2
  rm -rf "$1"
  CONDA_OVERRIDE_GLIBC=$CONDA_GLIBC CONDA_PKGS_DIRS=$PWD/.deps/conda-packages "$installer" create \
    --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${packages[@]}" >&2
  rm -rf .deps/conda-packages # Home folders on clusters are small.
  echo "${packages[*]}" >"$1/packages"
}

# build_with_environment FOLDER
build_with_environment() {
  # The compiler adds this rpath too, but after CMake's padding, where `cmake --install` misses it.
  conda_options+=("-DCMAKE_BUILD_RPATH=$1/lib" "-DCMAKE_IGNORE_PREFIX_PATH=/;/usr;/usr/local"
    "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined")
  CXX=$1/bin/$(uname -m)-conda-linux-gnu-g++
  export PATH=$1/bin:$PATH CXX CUDAHOSTCXX=$CXX
  export CMAKE_PREFIX_PATH=$1${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
}

use_conda() {
  local earlier packages
  conda_options=()
  choose_toolchain openblas
  choose_cuda
  earlier=$(cat "$CONDA_FOLDER/packages" 2>/dev/null || true)
  # The build, and jobs that wait, use these libraries: a forgotten module must not replace them.
  if [[ $earlier == "${packages[*]} cuda-version="* && ${PARORCH_CUDA:-} == OFF ]]; then
    read -ra packages <<<"$earlier"
  elif [[ $earlier == *cuda-version=* && $earlier != *cuda-nvcc* ]] && ! (site_has_nvcc); then
    echo "This checkout was built with the site's CUDA, and there is no such nvcc now." >&2
    echo "Load the same modules, or delete .deps and build to start again." >&2
    exit 2
  fi
  # A build cannot change its compiler.
  [ "$earlier" = "${packages[*]}" ] || ! conda_installer >/dev/null || rm -f build/CMakeCache.txt
  create_environment "$CONDA_FOLDER"
  build_with_environment "$CONDA_FOLDER"
}
