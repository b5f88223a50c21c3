# What the scripts share: the checkout's folders, apt, and the search for Rust, MinIO and Firecracker.
# shellcheck shell=bash

repo=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$repo/target}")
export CARGO_TARGET_DIR
export PATH="$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/sbin"

rust_prefix=/opt/thawbox-rust
minio_prefix=/opt/thawbox-minio
rust_version=$(sed -n 's/^rust-version = "\([0-9.]*\)".*/\1/p' "$repo/Cargo.toml")
# sudo hides the tools of whoever ran it, so their home is searched too.
mapfile -t homes < <(getent passwd "${SUDO_USER:-root}" root | cut -d: -f6 | uniq)

say() {
    printf '==> %s\n' "$*" >&2
}

fail() {
    printf 'error: %s\n' "$1" >&2
    shift
    (($# == 0)) || printf '  %s\n' "$@" >&2
    exit 1
}

require_root() {
    ((EUID == 0)) || fail "${0##*/} needs root" "run: sudo $0"
}

refresh_apt() {
    [[ -z ${apt_is_fresh:-} ]] || return 0
    type -P apt-get >/dev/null || fail "this host has no apt-get" "install these another way: $*"
    # One broken source, which we may not even need, fails the whole update.
    apt-get update -qq || say "Some package lists could not be updated; going on"
    apt_is_fresh=yes
}

apt_install() {
    refresh_apt "$@"
    say "Installing $*"
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends --no-remove \
        -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 "$@" </dev/null >&2
}

# Each need is a program or an absolute file, then its package.
install_missing() {
    local need file missing=()
    for need; do
        file=${need%:*}
        [[ $file == /* && -e $file ]] || type -P "$file" >/dev/null || missing+=("${need#*:}")
    done
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

# Prints the path of the program $1, from PATH or a user's usual folders.
find_program() {
    local home folders=$PATH
    for home in "${homes[@]}"; do
        folders+=":$home/.cargo/bin:$home/.local/bin:$home/bin"
    done
    PATH=$folders type -P "$1"
}

rust_is_new_enough() {
    printf '%s\n' "$rust_version" "$1" | sort --version-sort --check=quiet
}

# Puts first in PATH a Rust that is new enough and has the tools named, if there is one.
# Toolchains are used directly, since rustup's proxies work only for their own user.
use_rust() {
    local home bin tool version candidates=()
    if bin=$(RUSTUP_AUTO_INSTALL=0 rustc --print sysroot 2>/dev/null); then
        candidates+=("$bin/bin")
    fi
    for home in "${homes[@]}"; do
        candidates+=("$home"/.rustup/toolchains/{stable-,[0-9]}*/bin)
    done
    candidates+=("$rust_prefix"/rustup/toolchains/*/bin "$rust_prefix/conda/bin" /usr/local/bin /usr/bin)
    for bin in "${candidates[@]}"; do
        for tool in rustc "$@"; do
            [[ -x $bin/$tool ]] || continue 2
        done
        version=$("$bin/rustc" --version 2>/dev/null | cut -d' ' -f2) || continue
        if rust_is_new_enough "$version"; then
            # Cargo looks for subcommands in its own bin first, unless PATH gives that a place.
            export PATH="$bin:$PATH:${CARGO_HOME:-${HOME:-/root}/.cargo}/bin"
            return 0
        fi
    done
    return 1
}

find_minio() {
    if [[ -n ${THAWBOX_MINIO:-} ]]; then
        type -P "$THAWBOX_MINIO"
    else
        type -P "$minio_prefix/bin/minio" || find_program minio
    fi
}

# Makes THAWBOX_FIRECRACKER and THAWBOX_JAILER absolute paths of programs, and sets firecracker_version.
resolve_firecracker() {
    local name path
    for name in THAWBOX_FIRECRACKER THAWBOX_JAILER; do
        [[ -n ${!name:-} ]] || fail "$name is not set" "get Firecracker 1.16.1 or later from its releases, and run:" \
            "sudo THAWBOX_FIRECRACKER=/path/to/firecracker THAWBOX_JAILER=/path/to/jailer $0"
        path=$(type -P "${!name}") || fail "$name is ${!name}, which is not a program"
        export "$name=$(realpath "$path")"
    done
    firecracker_version=$("$THAWBOX_FIRECRACKER" --version | sed -n 1p)
    [[ $firecracker_version == Firecracker\ v* ]] ||
        fail "THAWBOX_FIRECRACKER is $THAWBOX_FIRECRACKER, which is not Firecracker"
}

# Some hosts offer the device with no hardware behind it.
kvm_works() {
    grep -qE '^flags.* (vmx|svm)( |$)' /proc/cpuinfo && (: <>/dev/kvm) 2>/dev/null
}

# A build under sudo would otherwise leave files that its user can neither rebuild nor delete.
give_back_target() {
    if [[ -n ${SUDO_UID:-} && -d $repo/target && $(stat -c %u "$repo") == "$SUDO_UID" ]]; then
        chown -R --no-dereference --from=0 --reference="$repo" "$repo/target"
    fi
}

# Readies this host for the system tests, and enters the checkout. Arguments name the Rust tools needed.
prepare_tests() {
    require_root
    "$repo/scripts/install-deps" --test
    use_rust "$@"
    THAWBOX_MINIO=$(realpath "$(find_minio)")
    export THAWBOX_MINIO THAWBOX_TEST_BASE_IMAGE=${THAWBOX_TEST_BASE_IMAGE:-$CARGO_TARGET_DIR/base-image}
    cd "$repo" || exit
    trap give_back_target EXIT
}

build_tests() {
    build_tests_beside true --code-interpreter
}

# Runs the command $1 while the images are made, which leaves most cores idle. Further arguments choose the images.
build_tests_beside() {
    local status=0
    say "build"
    cargo test --locked --no-run
    say "base images"
    "$CARGO_TARGET_DIR/debug/thawbox" admin base-image "${@:2}" "$THAWBOX_TEST_BASE_IMAGE" &
    "$1" || status=$?
    wait $!
    return "$status"
}

# The tests can reach no network, and their addresses and mounts are not the host's.
run_tests() {
    say "tests"
    unshare --net --mount sh -c 'ip link set lo up && exec "$@"' sh \
        cargo test --locked --offline --no-fail-fast "$@"
}
