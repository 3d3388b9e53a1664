# A daemon for each NUMA node of each GPU host. Set the image, and list each folder both in the
# ConfigMap and among the volumes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuferry
data:
  gpuferry.toml: |
    profile_directory = "/var/lib/gpuferry"

    [folders.nvme0]
    path = "/mnt/nvme0"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuferry
spec:
  selector:
    matchLabels: {app: gpuferry}
  template:
    metadata:
      labels: {app: gpuferry}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      runtimeClassName: nvidia
      automountServiceAccountToken: false
      # The daemon identifies jobs by their processes' cgroups. Also, CUDA IPC is reported to fail
      # between processes with the same PID.
      hostPID: true
      hostIPC: true
      containers:
        - name: gpuferry
          image: gpuferry:0.1.0
          command: [/usr/lib/gpuferry/serve-all, --config, /etc/gpuferry/gpuferry.toml]
          env:
            # The daemon sees every GPU without requesting one, so all remain available to jobs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # The runtimes' default profiles block io_uring.
            seccompProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              add: [SETUID, SETGID, SYS_NICE, IPC_LOCK]
          readinessProbe:
            exec:
              command: [gpuferry, status, --inflight]
            periodSeconds: 30
            timeoutSeconds: 15
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/gpuferry, readOnly: true}
            - {name: sockets, mountPath: /run/gpuferry}
            - {name: profiles, mountPath: /var/lib/gpuferry}
            - {name: nvme0, mountPath: /mnt/nvme0}
      volumes:
        - {name: config, configMap: {name: gpuferry}}
        - {name: sockets, hostPath: {path: /run/gpuferry, type: DirectoryOrCreate}}
        - {name: profiles, hostPath: {path: /var/lib/gpuferry, type: DirectoryOrCreate}}
        - {name: nvme0, hostPath: {path: /mnt/nvme0, type: Directory}}
