# A job that uses the host's daemons. A training job needs the same mounts and namespaces.
apiVersion: batch/v1
kind: Job
metadata:
  name: gpuferry-example
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      runtimeClassName: nvidia
      # CUDA IPC needs these. Where IPC is refused, the client copies GPU memory itself.
      hostPID: true
      hostIPC: true
      containers:
        - name: verify
          image: gpuferry:0.1.0
          command: [gpuferry, doctor, --verify, /data]
          env:
            - {name: GPUFERRY_JOB, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            # Mount the directory, not the sockets in it: a daemon restart replaces the sockets.
            - {name: sockets, mountPath: /run/gpuferry, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - {name: sockets, hostPath: {path: /run/gpuferry, type: Directory}}
        - {name: data, hostPath: {path: /mnt/nvme0, type: Directory}}
