#!/usr/bin/env bash
# What the parts of the matrix share. A part sources this first, and is then at the top of the checkout.
# shellcheck disable=SC2034 # The parts use the variables.
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

checkout=$PWD
cache=${XDG_CACHE_HOME:-$HOME/.cache}/gpuferry
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
# The builds that users do for themselves share one folder, so that their dependencies are compiled once.
# They are not optimised, since that would take most of the matrix's time and they test only the installing.
native_target=$target/matrix/native
native_build=("CARGO_TARGET_DIR=$native_target" CARGO_PROFILE_RELEASE_OPT_LEVEL=0)

stop() {
    echo "tests/matrix/${0##*/}: $1" >&2
    exit "${2:-1}"
}

((EUID == 0)) || stop "it needs root, to install tools and to start containers; run it with sudo" 2

# Starts this part again with mounts of its own, which all go when it ends.
use_own_mounts() {
    [[ -n ${MATRIX_HAS_OWN_MOUNTS:-} ]] || MATRIX_HAS_OWN_MOUNTS=1 exec unshare --mount "tests/matrix/${0##*/}"
}

# Sets `work` to a new folder outside the checkout, and makes the part's exit status follow its rows.
# The part may define `clean_up`, which runs before the folder is removed.
begin() {
    work=$(mktemp -d /var/tmp/gpuferry-matrix.XXXXXX) failures=0
    chmod 755 "$work"
    trap end EXIT
}

end() {
    local status=$?
    if declare -F clean_up >/dev/null; then clean_up >&2 || status=1; fi
    # Whatever is still mounted in the folder must not be emptied with it.
    if findmnt --raw --noheadings --output TARGET | grep "^$work/" >&2; then
        stop "$work is left in place, since the mounts above are still in it"
    fi
    rm -rf "$work"
    exit $((status ? status : failures > 0))
}

# Runs a command in an empty folder, and prints whether it passed: row DESCRIPTION COMMAND...
# A function fails at the first of its commands that fails. That would not hold if this used `if` or `||`.
row() {
    local status
    set +e
    (
        set -eE
        trap 'echo "this command failed: $BASH_COMMAND" >&2' ERR
        cd "$(mktemp -d "$work/row.XXXXXX")"
        chmod 755 .
        "${@:2}"
    ) >&2
    status=$?
    set -e
    if ((status == 0)); then
        echo "PASSED  $1"
    else
        echo "FAILED  $1"
        failures=$((failures + 1))
    fi
}

# expect_equal ACTUAL EXPECTED
expect_equal() {
    [[ $1 == "$2" ]] || stop "expected '$2', and got '$1'"
}

# expect_match TEXT PATTERN
expect_match() {
    grep -Eq -- "$2" <<<"$1" || stop "nothing matches '$2' in: $1"
}

# The command must fail, and for the right reason: expect_failure PATTERN COMMAND...
expect_failure() {
    local output
    if output=$("${@:2}" 2>&1); then stop "this should have failed: ${*:2}"; fi
    expect_match "$output" "$1"
}

# Repeats a command until it succeeds, for up to a minute.
eventually() {
    local deadline=$((SECONDS + 60))
    until "$@" &>/dev/null; do
        ((SECONDS < deadline)) || { "$@" && return; } || stop "this never succeeded: $*"
        sleep 0.2
    done
}

# Writes a file of random bytes. Its size is a multiple of no block or page.
make_data() {
    head -c 20000003 /dev/urandom >"$1"
}

# Prints the path of the one file in target/dist whose name ends like this.
built() {
    local files=("$target"/dist/gpuferry*"$1")
    [[ ${#files[@]} == 1 && -f ${files[0]} ]] || stop "$target/dist must have one gpuferry*$1; run deploy/build"
    echo "${files[0]}"
}

# Installs those of these Debian packages that are missing.
need_packages() {
    local name missing=()
    for name; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    # The lists that are already there may do, and the next step fails if they do not.
    apt-get update -qq >&2 || true
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends --no-upgrade \
        -o DPkg::Lock::Timeout=600 "${missing[@]}" >/dev/null
}

# Builds the C example for glibc 2.28 from an unpacked Debian package: build_c_example ARCHITECTURE FOLDER
build_c_example() {
    "$("$checkout/deploy/fetch" zig)/python-zig" cc -target "$1-linux-gnu.2.28" -s -fPIE -pie "$checkout/examples/round_trip.c" \
        -I "$2/usr/include" -L "$2/usr/lib/$1-linux-gnu" -lgpuferry -o round_trip
}
