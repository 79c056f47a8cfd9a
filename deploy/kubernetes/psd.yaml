# Two psd servers. This file has not been tested on a cluster.
#
# Build the image from deploy/Containerfile, and make the keys first:
#   psctl keygen --role admin admin.key && psctl keygen trainer.key
#   cat admin.key trainer.key | kubectl create secret generic psd-keys --from-file=keys=/dev/stdin
# Clients use psd-0.psd:7471,psd-1.psd:7471. To change the number of servers, export and import.
apiVersion: v1
kind: Service
metadata:
  name: psd
spec:
  clusterIP: None
  selector: {app: psd}
  ports:
    - {name: psd, port: 7471}
    - {name: metrics, port: 9471}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: psd
spec:
  serviceName: psd
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: psd}
  template:
    metadata:
      labels: {app: psd}
    spec:
      # A server that stops under a running job first writes its rows to disk.
      terminationGracePeriodSeconds: 900
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7471
        runAsGroup: 7471
        fsGroup: 7471
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: psd
          image: psd:0.1.0
          args:
            - --listen=0.0.0.0:7471
            - --metrics=0.0.0.0:9471
            - --data-dir=/var/lib/psd/data
            - --key-file=/etc/psd/keys
          ports:
            - {name: psd, containerPort: 7471}
            - {name: metrics, containerPort: 9471}
          # /healthz answers during a load too, so a long start needs no probe of its own.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 10
          # max_memory follows the limit.
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/psd}
            - {name: keys, mountPath: /etc/psd, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: psd-keys, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 128Gi}
