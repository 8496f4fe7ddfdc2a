# Sourced by the other scripts, which run from the repository's root.

# Prints the first Python on PATH that is at least 3.MINOR.
find_python() {
    local minor=$1 name
    for name in "${PYTHON:-python3}" "python3.$minor" python3.12 python3.13 python3.14; do
        if "$name" -c "import sys; sys.exit(sys.version_info < (3, $minor))" 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    echo "This needs Python 3.$minor or later. Install it, or set PYTHON to its path." >&2
    return 1
}

# Prints a Python of exactly this version: from PATH if it is there, else from conda-forge.
python_at() {
    local prefix=".venv-python$1"
    if "python$1" -c "import ensurepip" 2>/dev/null; then
        command -v "python$1"
    elif command -v micromamba >/dev/null; then
        [ -x "$prefix/bin/python" ] || micromamba create -q -y -p "$PWD/$prefix" -c conda-forge "python=$1" >&2
        echo "$prefix/bin/python"
    else
        echo "This needs micromamba, or python$1 on PATH." >&2
        return 1
    fi
}

# use_environment DIRECTORY PYTHON REQUIREMENT... makes and activates a virtual environment.
# It installs again only when the requirements or pyproject.toml have changed.
use_environment() {
    local directory=$1 python=$2
    shift 2
    [ -x "$directory/bin/python" ] || "$python" -m venv "$directory"
    local stamp
    stamp="$directory/installed-$({ echo "$PWD $*"; cat pyproject.toml; } | cksum | cut -d' ' -f1)"
    if [ ! -e "$stamp" ]; then
        echo "Installing into $directory. The first time, this takes a few minutes."
        "$directory/bin/python" -m pip install --quiet --upgrade pip
        "$directory/bin/python" -m pip install --quiet "$@"
        touch "$stamp"
    fi
    export VIRTUAL_ENV="$PWD/$directory" PATH="$PWD/$directory/bin:$PATH"
}

# Installs Debian packages, where that is possible without asking for a password.
try_apt() {
    local as_root=()
    command -v apt-get >/dev/null || return 1
    if [ "$(id -u)" != 0 ]; then
        sudo -n true 2>/dev/null || return 1
        as_root=(sudo)
    fi
    echo "Installing $* ..."
    "${as_root[@]}" apt-get update -qq &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >/dev/null
}
