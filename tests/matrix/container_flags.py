"""Prints a Kubernetes manifest's container as podman's arguments, one a line.

    container_flags.py MANIFEST HOST IMAGE

The folder HOST stands for the node's root, and the ConfigMaps are written into it. The GPU is left out.
"""

import sys
from pathlib import Path

import yaml

manifest, host, image = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
*config_maps, workload = yaml.safe_load_all(manifest.read_text())
pod = workload["spec"]["template"]["spec"]
[container] = pod["containers"]
security = container.get("securityContext", {})


def source_of(volume):
    if "configMap" in volume:
        [config_map] = [it for it in config_maps if it["metadata"]["name"] == volume["configMap"]["name"]]
        folder = host / "config-maps" / volume["name"]
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in config_map["data"].items():
            (folder / name).write_text(text)
        return folder
    folder = host / volume["hostPath"]["path"].lstrip("/")
    if volume["hostPath"]["type"] == "DirectoryOrCreate":
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    return folder


sources = {volume["name"]: source_of(volume) for volume in pod["volumes"]}
flags = [
    f"--volume={sources[mount['name']]}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}"
    for mount in container["volumeMounts"]
]
flags += [f"--env={it['name']}={it.get('value', workload['metadata']['name'])}" for it in container["env"]]
for action, names in security.get("capabilities", {}).items():
    flags += [f"--cap-{action}={name}" for name in names]
if pod.get("hostPID"):
    flags.append("--pid=host")
if pod.get("hostIPC"):
    flags.append("--ipc=host")
if security.get("readOnlyRootFilesystem"):
    # Kubernetes adds no writable /tmp or /run.
    flags += ["--read-only", "--read-only-tmpfs=false"]
if security.get("allowPrivilegeEscalation") is False:
    flags.append("--security-opt=no-new-privileges")
if security.get("seccompProfile") == {"type": "Unconfined"}:
    flags.append("--security-opt=seccomp=unconfined")
print(*flags, image, *container["command"], sep="\n")
