apiVersion: batch/v1
kind: Job
metadata:
  name: agcn-load
spec:
  backoffLimit: 3
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {app.kubernetes.io/name: agcn-load}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: load
          image: agcn-serve:0.1.0
          args: [load, --config, /project/agcn.yaml]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: agcn, key: redis-password}}
            - {name: AGCN_STORE__URL, value: "redis://:$(REDIS_PASSWORD)@agcn-redis:6379"}
            - {name: TMPDIR, value: /tmp}
          resources:
            requests: {cpu: "2", memory: 6Gi, ephemeral-storage: 10Gi}
            limits: {memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: project, mountPath: /project, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: project
          persistentVolumeClaim: {claimName: agcn-project, readOnly: true}
        - name: tmp
          emptyDir: {}
