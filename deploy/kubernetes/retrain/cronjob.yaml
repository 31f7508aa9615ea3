apiVersion: batch/v1
kind: CronJob
metadata:
  name: agcn-retrain
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0 # A version that failed the gate would fail again.
      activeDeadlineSeconds: 43200
      template:
        metadata:
          labels: {app.kubernetes.io/name: agcn-retrain}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: retrain
              image: agcn-serve-train:0.1.0
              args: [retrain, --config, /project/agcn.yaml]
              env:
                - name: REDIS_PASSWORD
                  valueFrom: {secretKeyRef: {name: agcn, key: redis-password}}
                - {name: AGCN_STORE__URL, value: "redis://:$(REDIS_PASSWORD)@agcn-redis:6379"}
                - {name: TMPDIR, value: /tmp}
              resources:
                requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 10Gi}
                limits: {memory: 8Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: project, mountPath: /project}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: project
              persistentVolumeClaim: {claimName: agcn-project}
            - name: tmp
              emptyDir: {}
