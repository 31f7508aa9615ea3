apiVersion: apps/v1
kind: Deployment
metadata:
  name: agcn
spec:
  strategy:
    # There may be no spare GPU for a new replica to start on.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: agcn
          image: agcn-serve-cuda:0.1.0  # Its own name, so that setting the CPU image cannot replace it.
          env:
            - {name: AGCN_DEVICE, value: cuda}
          resources:
            requests: {memory: 4Gi}
            limits: {memory: 6Gi, nvidia.com/gpu: "1"}
