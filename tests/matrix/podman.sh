#!/usr/bin/env bash
# Runs podman and buildah apart from the host's own containers, images and networks. A part sources this
# after rows.sh, and after it has called `use_own_mounts` and `begin`.

need_packages podman buildah runc
storage=(--root "${work:?}/storage" --runroot "$work/run" --storage-driver overlay)
# The default limits of a container can be higher than this host lets anyone set.
limits=(--ulimit "nofile=$(ulimit -Hn)" --ulimit nproc=4096)

podman() {
    command podman "${storage[@]}" --tmpdir "$work/podman" --network-config-dir "$work/networks" \
        --runtime runc --cgroup-manager cgroupfs --events-backend none "$@"
}

buildah() {
    command buildah "${storage[@]}" "$@"
}

run_container() {
    podman run --pull never --network none "${limits[@]}" "$@"
}

clean_up() {
    podman rm --all --force --time 5 >/dev/null
    if mountpoint --quiet "$work/storage/overlay"; then umount --recursive "$work/storage/overlay"; fi
}
