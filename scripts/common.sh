# What the scripts share. They source it; it is not run.
# shellcheck shell=bash disable=SC2034

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/psd
cores=$(nproc)

build_packages=(build-essential cmake help2man ninja-build pkg-config protobuf-c-compiler
    libcmocka-dev libhiredis-dev libinih-dev libjansson-dev libjemalloc-dev libmicrohttpd-dev
    libprotobuf-c-dev libssl-dev libsystemd-dev libunistring-dev libuv1-dev libxxhash-dev zlib1g-dev)
lint_packages=(ca-certificates clang-format-14 clang-tidy-14 git python3-venv shellcheck)
test_packages=(file redis-tools systemd)

say() {
    printf '\n== %s\n' "$*"
}

# Prints the comment at the top of the script.
usage() {
    sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}

apt_get() {
    local command=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    ((EUID == 0)) || command=(sudo "${command[@]}")
    "${command[@]}" "$@"
}

# install_packages PACKAGE...: installs those that are missing.
install_packages() {
    local package missing=()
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
    apt_get update
    apt_get install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# venv FOLDER REQUIREMENT...
venv() {
    python3 -m venv "$1" && "$1/bin/pip" install --quiet "${@:2}"
}

# make_env NAME MAKER ARGUMENT...: has MAKER make the folder $cache/NAME, unless it has done so
# already with these arguments.
make_env() {
    local folder=$cache/$1 maker=$2
    shift 2
    mkdir -p "$cache"
    (
        flock 9
        [[ $(cat "$folder/installed" 2>/dev/null) == "$*" ]] && exit
        rm -rf "$folder" && "$maker" "$folder" "$@" && echo "$*" >"$folder/installed"
    ) 9>"$folder.lock"
}

# build_in FOLDER [CMAKE_OPTION...]
build_in() {
    local folder=$root/$1
    shift
    cmake -S "$root" -B "$folder" -G Ninja --no-warn-unused-cli --log-level=WARNING "$@" &&
        cmake --build "$folder" --parallel "$cores"
}
