# Two replicas that share Valkey and PostgreSQL. It needs Kubernetes 1.30, your image, and a Secret
# called `roundhouse` with ADMIN_KEY, POSTGRES_PASSWORD and VALKEY_PASSWORD; see docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata: { name: roundhouse }
data:
  roundhouse.toml: |
    listen = "0.0.0.0:8000"
    metrics_listen = "0.0.0.0:9000"
    admin_key = "${ADMIN_KEY}"
    store = "postgres://roundhouse:${POSTGRES_PASSWORD}@roundhouse-postgres/roundhouse"
    limits = "redis://:${VALKEY_PASSWORD}@roundhouse-valkey"
    drain_seconds = 60

    # For engines in other pods, give their driver and the URL of a headless Service.
    [backends.local]
    driver = "native"
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    threads = 2
    kv_cache_tokens = 32768

    [models.chat]
    backends = ["local"]

    [tenants.search]
    requests_per_minute = 600
    tokens_per_day = 5_000_000
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: roundhouse }
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: roundhouse }
  template:
    metadata:
      labels: { app: roundhouse }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9000" }
    spec:
      # 5 s of preStop, `drain_seconds`, and up to 20 s for the last usage to be written.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: roundhouse }
      containers:
        - name: roundhouse
          image: roundhouse:0.1.0
          args: [--config, /etc/roundhouse/roundhouse.toml, --log-format, json]
          envFrom:
            - secretRef: { name: roundhouse }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: metrics, containerPort: 9000 }
          # Probes use the metrics port, which is always plain HTTP and stays open during a stop.
          startupProbe:
            httpGet: { path: /health/ready, port: metrics }
            periodSeconds: 2
            # Half an hour to download and load the models.
            failureThreshold: 900
          livenessProbe:
            httpGet: { path: /health/live, port: metrics }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health/ready, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # SIGTERM closes the listener, so the Service has to stop sending connections first.
            preStop:
              sleep: { seconds: 5 }
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            # The whole folder: a file mounted by subPath would never change, and so never be reloaded.
            - { name: config, mountPath: /etc/roundhouse }
            - { name: data, mountPath: /data }
      volumes:
        - { name: config, configMap: { name: roundhouse } }
        - { name: data, emptyDir: {} }
---
# The metrics port takes no key, so it is not in the Service.
apiVersion: v1
kind: Service
metadata: { name: roundhouse }
spec:
  selector: { app: roundhouse }
  ports:
    - { name: http, port: 80, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: roundhouse }
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app: roundhouse }
---
# Limits. It keeps nothing on disk, since spending is rebuilt from PostgreSQL.
apiVersion: apps/v1
kind: Deployment
metadata: { name: roundhouse-valkey }
spec:
  # Two at once would each count a part.
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: roundhouse-valkey }
  template:
    metadata:
      labels: { app: roundhouse-valkey }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: valkey
          image: valkey/valkey:9
          command: [valkey-server, --save, "", --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: { name: roundhouse, key: VALKEY_PASSWORD }
          readinessProbe:
            tcpSocket: { port: 6379 }
            periodSeconds: 2
          resources:
            requests: { cpu: 100m, memory: 128Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata: { name: roundhouse-valkey }
spec:
  selector: { app: roundhouse-valkey }
  ports:
    - { port: 6379 }
---
# Keys and usage. One instance, without backups.
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: roundhouse-postgres }
spec:
  serviceName: roundhouse-postgres
  selector:
    matchLabels: { app: roundhouse-postgres }
  template:
    metadata:
      labels: { app: roundhouse-postgres }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: postgres
          image: postgres:18
          env:
            - { name: POSTGRES_USER, value: roundhouse }
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: { name: roundhouse, key: POSTGRES_PASSWORD }
          readinessProbe:
            exec:
              command: [pg_isready, -h, 127.0.0.1, -U, roundhouse]
            periodSeconds: 2
          resources:
            requests: { cpu: 250m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/postgresql }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
---
apiVersion: v1
kind: Service
metadata: { name: roundhouse-postgres }
spec:
  selector: { app: roundhouse-postgres }
  ports:
    - { port: 5432 }
