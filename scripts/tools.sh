# shellcheck shell=bash
# Installing the programs that the tests and the linters need. They go in one folder, outside the checkout.
tools=${XDG_CACHE_HOME:-$HOME/.cache}/atoll-tests
mkdir -p "$tools"
export PATH=$tools/bin:$PATH

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_install() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    # A source that has nothing to do with these may be down.
    as_root apt-get update -qq || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}

# Puts one program from conda-forge on the PATH: the package, and the program if its name differs.
conda_install() {
    local program=${2:-$1}
    [ -e "$tools/bin/$program" ] && return
    micromamba create -q -y -p "$tools/conda/$1" -c conda-forge "$1" >/dev/null
    mkdir -p "$tools/bin"
    ln -sf "$tools/conda/$1/bin/$program" "$tools/bin/$program"
}

# Puts a package from PyPI in a virtual environment, $tools/python.
pip_install() {
    [ -e "$tools/python/bin/$1" ] && return
    python3 -m venv "$tools/python"
    "$tools/python/bin/pip" install -q --disable-pip-version-check "$1"
}
