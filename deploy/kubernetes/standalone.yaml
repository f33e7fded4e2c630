# One Owlpost on one volume. It needs the image of deploy/Dockerfile, and a secret with a key for tokens:
#
#   kubectl create secret generic owlpost-keys --from-literal=first.secret="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: owlpost
spec:
  selector: { app.kubernetes.io/name: owlpost, app.kubernetes.io/component: standalone }
  ports:
    - { name: native, port: 9099 }
    - { name: http, port: 9080 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: owlpost
spec:
  # A second replica would be another store.
  replicas: 1
  serviceName: owlpost
  selector:
    matchLabels: &labels { app.kubernetes.io/name: owlpost, app.kubernetes.io/component: standalone }
  template:
    metadata:
      labels: *labels
    spec:
      # The service's OWLPOST_* variables would be read as flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # 10 s for the last answers, and 25 s for the topics to store their cursors.
      terminationGracePeriodSeconds: 45
      securityContext:
        { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: owlpost
          image: owlpost:0.1.0
          args: [standalone, --data-dir=/data/store, --token-keys=/keys, --admin-listen=0.0.0.0:9081, --log-format=json]
          ports:
            - { name: native, containerPort: 9099 }
            - { name: http, containerPort: 9080 }
            # The console, the admin calls and /metrics. No service exposes it.
            - { name: admin, containerPort: 9081 }
          # The ports open once the store has recovered.
          startupProbe: { httpGet: { path: /healthz, port: admin }, periodSeconds: 2, failureThreshold: 150 }
          livenessProbe: { httpGet: { path: /healthz, port: admin }, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 2, timeoutSeconds: 2 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: keys, mountPath: /keys, readOnly: true }
      volumes:
        - { name: keys, secret: { secretName: owlpost-keys } }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
