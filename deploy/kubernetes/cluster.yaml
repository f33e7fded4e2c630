# Three hubs and two proxies, beside a ZooKeeper and bookies that are deployed apart. Change --zookeeper.
# It needs the image of deploy/Dockerfile, and a secret with a key for tokens:
#
#   kubectl create secret generic owlpost-keys --from-literal=first.secret="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: owlpost-hubs
spec:
  # A proxy starts from any hub that is ready, and is redirected to the others by their pods' addresses.
  selector: { app.kubernetes.io/name: owlpost, app.kubernetes.io/component: hub }
  ports:
    - { name: native, port: 4080 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: owlpost-hub
spec:
  replicas: 3
  # A new hub is there to take the topics before an old one leaves.
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  minReadySeconds: 10
  selector:
    matchLabels: &hub { app.kubernetes.io/name: owlpost, app.kubernetes.io/component: hub }
  template:
    metadata:
      labels: *hub
    spec:
      # The services' OWLPOST_* variables would be read as flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # A handover waits 15 s for its turn, 10 s for its last writes, and 10 s for the last answers.
      terminationGracePeriodSeconds: 45
      securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
      topologySpreadConstraints:
        - { maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: { matchLabels: *hub } }
      containers:
        - name: hub
          image: owlpost:0.1.0
          args: [hub, --zookeeper=zookeeper:2181, --advertise=$(POD_IP), --token-keys=/keys, --log-format=json]
          env:
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
          ports:
            - { name: native, containerPort: 4080 }
            - { name: http, containerPort: 4180 }
          # A hub waits out an outage of its store, so that must not restart it.
          livenessProbe: { httpGet: { path: /healthz, port: http }, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 2, timeoutSeconds: 2 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: keys, mountPath: /keys, readOnly: true }
      volumes:
        - { name: keys, secret: { secretName: owlpost-keys } }
---
apiVersion: v1
kind: Service
metadata:
  name: owlpost
spec:
  selector: { app.kubernetes.io/name: owlpost, app.kubernetes.io/component: proxy }
  ports:
    - { name: native, port: 9099 }
    - { name: http, port: 9080 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: owlpost-proxy
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: &proxy { app.kubernetes.io/name: owlpost, app.kubernetes.io/component: proxy }
  template:
    metadata:
      labels: *proxy
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # --drain-delay, in which the service drops the pod; --drain-time; and 12 s for the last answers.
      terminationGracePeriodSeconds: 35
      securityContext: { runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }
      topologySpreadConstraints:
        - { maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway, labelSelector: { matchLabels: *proxy } }
      containers:
        - name: proxy
          image: owlpost:0.1.0
          args: [proxy, --hub=owlpost-hubs:4080, --token-keys=/keys, --admin-listen=0.0.0.0:9081, --drain-delay=10s, --drain-time=10s, --log-format=json]
          ports:
            - { name: native, containerPort: 9099 }
            - { name: http, containerPort: 9080 }
            # The console, the admin calls and /metrics. No service exposes it.
            - { name: admin, containerPort: 9081 }
          livenessProbe: { httpGet: { path: /healthz, port: admin }, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 2, timeoutSeconds: 2 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: keys, mountPath: /keys, readOnly: true }
      volumes:
        - { name: keys, secret: { secretName: owlpost-keys } }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: owlpost-hub
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: owlpost, app.kubernetes.io/component: hub }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: owlpost-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: owlpost, app.kubernetes.io/component: proxy }
