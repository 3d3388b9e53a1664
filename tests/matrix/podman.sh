#!/usr/bin/env bash
# Runs podman and buildah apart from the host's own containers, images and networks. A part sources this
# after rows.sh, and after it has called `use_own_mounts` and `begin`.

need_packages podman buildah crun
storage=(--root "${work:?}/storage" --runroot "$work/run" --storage-driver overlay)

podman() {
    command podman "${storage[@]}" --tmpdir "$work/podman" --network-config-dir "$work/networks" \
        --runtime crun --cgroup-manager cgroupfs --events-backend none "$@"
}

buildah() {
    command buildah "${storage[@]}" "$@"
}

# Runs a container with no network. It keeps this process's limits, since podman's own may be out of reach.
run_container() {
    podman run --pull never --network none --ulimit host "$@"
}

clean_up() {
    podman rm --all --force --time 5 >/dev/null
    if mountpoint --quiet "$work/storage/overlay"; then umount --recursive "$work/storage/overlay"; fi
}
