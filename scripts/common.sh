# What the scripts share. They source it; it is not run.
# shellcheck shell=bash disable=SC2034

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/psd
cores=$(nproc)

build_packages=(build-essential cmake ninja-build pkg-config protobuf-c-compiler
    libcmocka-dev libhiredis-dev libinih-dev libjansson-dev libjemalloc-dev libmicrohttpd-dev
    libprotobuf-c-dev libssl-dev libsystemd-dev libuv1-dev libxxhash-dev zlib1g-dev)
lint_packages=(clang-format-14 clang-tidy-14 git python3-venv shellcheck)
test_packages=(python3-dev)

say() {
    printf '\n== %s\n' "$*"
}

# Prints the comment at the top of the script.
usage() {
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}

# install_packages PACKAGE...: installs those that are missing, through sudo unless run as root.
install_packages() {
    local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian or Ubuntu, so going on as if these were installed: $*" >&2
        return
    fi
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# make_venv NAME REQUIREMENT...: makes $cache/NAME, unless it already holds just these.
make_venv() {
    local venv=$cache/$1
    shift
    mkdir -p "$cache"
    (
        flock 9
        [[ $(cat "$venv/installed" 2>/dev/null) == "$*" ]] && exit
        python3 -m venv --clear "$venv" &&
            "$venv/bin/pip" install --quiet --no-compile "$@" &&
            echo "$*" >"$venv/installed"
    ) 9>"$venv.lock"
}

# build_in FOLDER [CMAKE_OPTION...]
build_in() {
    local folder=$root/$1
    shift
    cmake -S "$root" -B "$folder" -G Ninja --log-level=WARNING "$@" &&
        cmake --build "$folder" --parallel "$cores"
}
