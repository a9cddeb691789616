# Trains train.py on two GB10 nodes (DGX Spark) that are cabled to each other, with NCCL over RoCE.
# The API server accepts this manifest; it has not run on that hardware.
#
#   kubectl create configmap train-script --from-file=examples/train.py
#   kubectl apply -f examples/gb10.yaml
apiVersion: relight.dev/v1alpha1
kind: TrainingJob
metadata:
  name: bytes-gb10
spec:
  nodes: 2
  checkpoint: {path: /ckpt}
  template:
    spec:
      runtimeClassName: nvidia
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-GB10, NVIDIA-GB10-SHARED]}
      containers:
        - name: trainer
          image: nvcr.io/nvidia/pytorch:25.11-py3
          command: [python, /script/train.py]
          args:
            - --checkpoint-dir=/ckpt
            - --checkpoint-every=200
            - --steps=20000
            - --width=512
            - --layers=8
            - --context=512
            - --batch=32
            - --learning-rate=3e-4
          env:
            # One cable is two interfaces. `ibdev2netdev` on a node shows which ones are up.
            - {name: NCCL_IB_HCA, value: "rocep1s0f1,roceP2p1s0f1"}
            - {name: NCCL_SOCKET_IFNAME, value: enp1s0f1np1}
            - {name: GLOO_SOCKET_IFNAME, value: enp1s0f1np1}
            # Leave NCCL_IB_GID_INDEX unset: a link flap can move the index.
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            # A mounted device can be opened only by a privileged container. An RDMA device plugin replaces
            # both this and the volume, and then IPC_LOCK is enough.
            privileged: true
            capabilities: {add: [IPC_LOCK]}
          volumeMounts:
            - {name: script, mountPath: /script}
            - {name: ckpt, mountPath: /ckpt}
            - {name: rdma, mountPath: /dev/infiniband}
      volumes:
        - name: script
          configMap: {name: train-script}
        - name: ckpt
          hostPath: {path: /var/lib/relight-example/gb10, type: DirectoryOrCreate}
        - name: rdma
          hostPath: {path: /dev/infiniband, type: Directory}
