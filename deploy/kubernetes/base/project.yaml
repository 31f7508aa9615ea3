# agcn.yaml, the models, the edge files and the event archive. Replicas reload changes to the first two without a restart.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: agcn-project
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
