# One Redis server, to start with. For failover or more memory, point AGCN_STORE__URL at a Redis Cluster.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: agcn-redis
spec:
  serviceName: agcn-redis
  selector:
    matchLabels: {app.kubernetes.io/name: agcn-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: agcn-redis}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
        fsGroup: 10001
      containers:
        - name: redis
          image: redis:7.4-alpine
          command: [redis-server, --dir, /data, --appendonly, "yes", --save, ""]
          # A full store refuses writes and still serves reads. The rest of the memory limit is for AOF rewrites.
          args: [--requirepass, $(REDISCLI_AUTH), --maxmemory, 6gb, --maxmemory-policy, noeviction]
          ports:
            - {name: redis, containerPort: 6379}
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: agcn, key: redis-password}}
          resources:
            requests: {cpu: "1", memory: 8Gi}
            limits: {memory: 8Gi}
          readinessProbe:
            exec: {command: [sh, -c, redis-cli ping | grep -q PONG]}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            tcpSocket: {port: redis}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 30Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: agcn-redis
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: agcn-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: agcn-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: agcn-redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [agcn, agcn-load, agcn-retrain]}
      ports:
        - {port: 6379}
