#!/usr/bin/env bash
# The container files run this script, and so can a host. docs/getting-started/installation.md
# describes it.
set -euo pipefail

usage() {
  cat <<'END'
Usage: install.sh [OPTION]... FOLDER

Make a Python environment in FOLDER with Piton, vLLM and the CPU build of torch, and no GPU package.

  --extras NAMES     Piton's extras, with commas between, such as ascend or ray,mooncake
  --torch SOURCE     Where torch comes from: the URL of an index of its CPU builds, or conda-forge,
                     which needs micromamba (default: https://download.pytorch.org/whl/cpu)
  --wheel FILE       Install this wheel of Piton, and compile nothing
  --system           As root on Debian or Ubuntu: also install the system packages that Piton needs,
                     and add the user piton. A compiler that this installs is removed at the end

PYTHON names the interpreter (default: python3). PITON_INSTRUCTION_SETS=native compiles only for
this CPU. PIP_INDEX_URL names a mirror of PyPI.
END
}

fail() {
  echo "install.sh: $*" >&2
  exit 1
}

step() {
  echo "==> $*"
}

read_arguments() {
  extras='' torch=https://download.pytorch.org/whl/cpu wheel='' system=false prefix=''
  while (($#)); do
    case $1 in
      --extras | --torch | --wheel)
        (($# > 1)) || fail "$1 needs a value."
        printf -v "${1#--}" %s "$2"
        shift
        ;;
      --extras=* | --torch=* | --wheel=*)
        set -- "${1%%=*}" "${1#*=}" "${@:2}"
        continue
        ;;
      --system) system=true ;;
      -h | --help) usage && exit ;;
      -*) fail "There is no option $1. See --help." ;;
      *)
        [[ -z $prefix ]] || fail "Name one folder, not both $prefix and $1."
        prefix=$(realpath --canonicalize-missing -- "$1")
        ;;
    esac
    shift
  done
}

check_arguments() {
  [[ -n $prefix ]] || fail "Name the folder to install into. See --help."
  [[ ! -e $prefix || (-d $prefix && -z $(ls -A "$prefix")) ]] ||
    fail "$prefix is not empty. Remove it, or name a new folder."
  [[ -z $wheel || -f $wheel ]] || fail "There is no wheel at $wheel."
  local known extra
  known=$(sed -n '/^\[project.optional-dependencies]/,/^$/s/ = .*//p' "$source/pyproject.toml" | xargs)
  for extra in ${extras//,/ }; do
    [[ " $known " == *" $extra "* ]] || fail "There is no extra $extra. Choose from: $known."
  done
  if [[ $torch == conda-forge ]]; then
    [[ ,$extras, != *,ascend,* ]] ||
      fail "torch-npu cannot load beside conda-forge's torch. Leave out --torch conda-forge."
    command -v micromamba >/dev/null || fail "--torch conda-forge needs micromamba on the PATH."
  elif [[ $torch != *://* ]]; then
    fail "--torch is $torch. Give conda-forge, or the URL of an index."
  fi
  if $system; then
    ((EUID == 0)) || fail "--system needs root."
    command -v apt-get >/dev/null || fail "--system needs Debian or Ubuntu."
  fi
}

system_packages() {
  dpkg-query --show --showformat '${db:Status-Status} ${binary:Package}\n' |
    sed -n 's/^installed //p' | sort
}

set_up_system() {
  step "Installing system packages"
  # curl is a container's health check, and tini its first process.
  local to_run=(ca-certificates curl tini) to_build=(g++-12)
  if [[ $torch != conda-forge && $(command -v "$python" || echo /usr/bin/) =~ ^(/usr)?/bin/ ]]; then
    to_run+=(python3-venv) to_build+=(python3-dev)
  fi
  [[ ,$extras, != *,mooncake,* ]] || to_run+=(libibverbs1 libnuma1)
  export DEBIAN_FRONTEND=noninteractive
  apt-get update
  apt-get install --yes --no-install-recommends "${to_run[@]}"
  if [[ -z $wheel ]]; then
    system_packages >"$work/packages"
    apt-get install --yes --no-install-recommends "${to_build[@]}"
    mapfile -t build_packages < <(system_packages | comm -13 "$work/packages" -)
    export CXX=${CXX:-g++-12}
  fi
  if ! id piton &>/dev/null; then
    groupadd --gid 10001 piton
    useradd --uid 10001 --gid piton --no-log-init --shell /usr/sbin/nologin \
      --create-home --home-dir /var/lib/piton piton
  fi
}

check_tools() {
  if [[ -z $wheel ]]; then
    command -v "${CXX:-c++}" >/dev/null ||
      fail "Piton's kernels need a C++20 compiler. Install g++ 12 or newer, or give --wheel."
  fi
  if [[ $torch != conda-forge ]]; then
    "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
      fail "$python is not Python 3.11 or newer with venv. Name one with PYTHON=..."
  fi
}

pinned() {
  sed -n "s/^$1==//p" "$source/constraints.txt"
}

uv_install() {
  "$work/tools/bin/uv" pip install --python "$prefix/bin/python" --constraints "$work/pins.txt" "$@"
}

make_environment() {
  step "Making the environment in $prefix"
  is_unfinished=true
  if [[ $torch == conda-forge ]]; then
    local series
    series=$(pinned torch | cut -d. -f1,2)
    micromamba create --yes --prefix "$prefix" --override-channels --channel conda-forge \
      "pytorch=$series.*=cpu*" 'python>=3.11,<3.14' pip
  else
    "$python" -m venv "$prefix"
  fi
  cp "$source/constraints.txt" "$work/pins.txt"
  # The installers and build tools stay out of the environment.
  "$prefix/bin/python" -m pip install --quiet --target "$work/tools" "uv==$(pinned uv)"
}

install_torch() {
  step "Installing the CPU build of torch"
  # torchvision prepares images, and torchaudio resamples speech. PyPI's need the CUDA build.
  if [[ $torch != conda-forge ]]; then
    uv_install --compile-bytecode --no-deps --default-index "$torch" torch torchvision torchaudio
  fi
  local version
  version=$("$prefix/bin/python" -c 'from importlib.metadata import version; print(version("torch"))')
  [[ $torch == conda-forge || $version == *+cpu ]] ||
    fail "$torch has torch $version, which is not the CPU build."
  # So that nothing later replaces it. vLLM needs an older setuptools from Python 3.12 on.
  sed -i "s/^torch==.*/torch==$version/; /^setuptools==/d" "$work/pins.txt"
  uv_install --compile-bytecode torch numpy
}

build_vllm() {
  step "Building vLLM $(pinned vllm) without its kernels"
  uv_install --quiet --target "$work/tools" 'setuptools<81' setuptools-scm setuptools-rust wheel
  # The build imports torch, so it is not isolated. CARGO=false skips the optional Rust front end.
  VLLM_TARGET_DEVICE=empty CARGO=false PYTHONPATH=$work/tools \
    uv_install --compile-bytecode --no-deps --no-binary vllm --no-build-isolation vllm
}

build_piton() {
  step "Compiling Piton's kernels"
  "$work/tools/bin/uv" build --wheel --python "$prefix/bin/python" --out-dir "$work/wheel" \
    --build-constraints "$work/pins.txt" --config-setting "build-dir=$work/build" "$source"
  wheel=$(echo "$work"/wheel/*.whl)
}

install_piton() {
  step "Installing Piton and the remaining packages"
  # xgrammar asks for it, and uses it only on a GPU.
  echo triton >"$work/excluded.txt"
  uv_install --compile-bytecode --excludes "$work/excluded.txt" \
    --group "$source/pyproject.toml:serve" "$wheel${extras:+[$extras]}"
}

# Other packages' own tests, and the headers for C++ extensions of torch.
remove_unused_files() {
  local site
  site=$("$prefix/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  find "$site"/{networkx,scipy,sympy} -type d -name tests -prune -exec rm -r {} +
  rm -rf "$site/torch/include" "$prefix"/include/{ATen,absl,c10,google,torch}
}

clean_up() {
  if $is_unfinished; then
    find "$prefix" -mindepth 1 -delete 2>/dev/null || true
    echo "install.sh: The installation failed, and $prefix is left empty." >&2
  fi
  if ((${#build_packages[@]})); then
    step "Removing the compiler"
    apt-get purge --yes "${build_packages[@]}"
  fi
  rm -rf "$work"
}

source=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
python=${PYTHON:-python3}
read_arguments "$@"
check_arguments

work=$(mktemp --directory) is_unfinished=false build_packages=()
trap clean_up EXIT
# No download outlives the script, so none ends up in an image.
export TMPDIR=$work UV_CACHE_DIR=$work/uv MAMBA_ROOT_PREFIX=$work/mamba CONDA_PKGS_DIRS=$work/conda
export PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1
export UV_SYSTEM_CERTS=1 UV_LINK_MODE=copy
[[ -z ${PIP_INDEX_URL:-} ]] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$PIP_INDEX_URL}
# The servers' user must be able to read what root installs.
if $system; then umask 022 && set_up_system; fi

check_tools
make_environment
install_torch
build_vllm
[[ -n $wheel ]] || build_piton
install_piton
remove_unused_files
"$prefix/bin/piton" --version
is_unfinished=false
step "Installed $(du --summarize --si "$prefix" | cut -f1) in $prefix. Next, run $prefix/bin/piton doctor"
