# Shared by the scripts in tools/ and by .ci/run.

BUILD_PACKAGES=(g++ cmake ninja-build ccache libeigen3-dev libfmt-dev nlohmann-json3-dev libcli11-dev libdlpack-dev
                librapidcheck-dev libgtest-dev libgmock-dev libzip-dev libboost-context-dev)

# The tests' Python environment. It lies outside the checkout, so that several checkouts share it.
VENV=${FLA_VERIFY_VENV:-${XDG_CACHE_HOME:-$HOME/.cache}/fla-verify/venv}

# Installs those of the given Debian packages that are missing.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so nothing is installed. You need the like of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [ "$(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  if [ "$(id -u)" -ne 0 ]; then
    command -v sudo >/dev/null || { echo "error: run as root: apt-get install ${missing[*]}" >&2; return 1; }
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Puts the Python environment first on the PATH, with these dependency groups of pyproject.toml installed.
use_python() {
  if [ ! -x "$VENV/bin/python" ]; then
    install_packages python3-dev python3-venv ca-certificates
    python3 -m venv "$VENV"
  fi
  export PATH=$VENV/bin:$PATH
  export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
  python -m pip install --quiet 'pip>=25.1'
  python -m pip install --quiet "${@/#/--group=}"
}
