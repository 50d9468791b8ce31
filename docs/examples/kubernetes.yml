# Control a pod with: kubectl exec deploy/orders -- fairing status --state-dir /var/lib/fairing
# An ordered or a broadcasting consumer needs a state folder that lasts: use a StatefulSet with a volume claim.
apiVersion: v1
kind: ConfigMap
metadata: { name: orders }
data:
  fairing.toml: |
    [rocketmq]
    name_servers = ["rocketmq-namesrv:9876"]

    [consumers.orders]
    plugin = "builtin:print" # or { url = "https://...", sha256 = "..." }; editing this deploys it
    topics = { orders = "*" }
    start = "first"
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: orders }
spec:
  replicas: 2
  selector: { matchLabels: { app: orders } }
  template:
    metadata:
      labels: { app: orders }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      terminationGracePeriodSeconds: 60 # longer than limits.drain and the last commit
      containers:
        - name: fairing
          image: YOUR-REGISTRY/fairing # built from the Dockerfile beside this file
          env: [{ name: FAIRING_LOG_FORMAT, value: json }]
          ports: [{ name: metrics, containerPort: 9464 }]
          startupProbe: { httpGet: { path: /healthz, port: metrics }, periodSeconds: 2, failureThreshold: 60 }
          livenessProbe: { httpGet: { path: /healthz, port: metrics } }
          readinessProbe: { httpGet: { path: /readyz, port: metrics } }
          resources: { requests: { cpu: 250m }, limits: { memory: 1Gi } }
          volumeMounts:
            - { name: config, mountPath: /etc/fairing }
            - { name: state, mountPath: /var/lib/fairing }
      volumes:
        - { name: config, configMap: { name: orders } }
        - { name: state, emptyDir: {} }
