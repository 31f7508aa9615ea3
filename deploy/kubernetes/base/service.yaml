apiVersion: apps/v1
kind: Deployment
metadata:
  name: agcn
spec:
  # The autoscaler owns the number of replicas. Each has one worker, and so uses one core.
  selector:
    matchLabels: {app.kubernetes.io/name: agcn}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: agcn}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 40
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: agcn}
      containers:
        - name: agcn
          image: agcn-serve:0.1.0
          args: [serve, --host, 0.0.0.0, --config, /project/agcn.yaml]
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: AGCN_API_KEY
              valueFrom: {secretKeyRef: {name: agcn, key: api-key}}
            - name: AGCN_READ_KEY
              valueFrom: {secretKeyRef: {name: agcn, key: read-key, optional: true}}
            - name: AGCN_EVENTS_KEY
              valueFrom: {secretKeyRef: {name: agcn, key: events-key, optional: true}}
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: agcn, key: redis-password}}
            - {name: AGCN_STORE__URL, value: "redis://:$(REDIS_PASSWORD)@agcn-redis:6379"}
            - {name: TMPDIR, value: /tmp}
          resources:
            # No CPU limit: throttling would stall requests for longer than their budget.
            requests: {cpu: "1", memory: 768Mi}
            limits: {memory: 1536Mi}
          startupProbe:
            # On a processor model other than the one that built the image, the kernels compile again.
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              # Requests keep arriving until every node has observed the endpoint's removal.
              exec: {command: [sleep, "5"]}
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
---
apiVersion: v1
kind: Service
metadata:
  name: agcn
  labels: {app.kubernetes.io/name: agcn}
spec:
  selector: {app.kubernetes.io/name: agcn}
  ports:
    - {name: http, port: 8000, targetPort: http}
