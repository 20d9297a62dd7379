# Gives each server a name of its own, pserver-N.pserver.
apiVersion: v1
kind: Service
metadata:
  name: pserver
spec:
  clusterIP: None
  # Clients wait for a server by themselves, and a name that does not resolve would be cached.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: sluice, app.kubernetes.io/component: pserver}
  ports:
    - {name: grpc, port: 6170}
    - {name: metrics, port: 9170}
---
# A checkpoint is complete when every server has written its part, so they share one volume.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sluice-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pserver
spec:
  serviceName: pserver
  replicas: 2 # Also in --server-count, and in the trainers' SLUICE_SERVERS.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: sluice, app.kubernetes.io/component: pserver}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sluice, app.kubernetes.io/component: pserver}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9170"}
    spec:
      # Time to write a checkpoint after SIGTERM.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      # Most ReadWriteMany storage ignores fsGroup. Until the volume can be written, this holds the
      # server back, so that no job trains without checkpoints.
      initContainers:
        - name: check-volume
          image: sluice
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -c
            - |
              probe=`mktemp -p /checkpoints` && rm "$probe" && exit
              echo "user `id -u` cannot write to the claim sluice-checkpoints; apply" \
                "volume-owner.yaml, or give the volume to that user on the storage's side" >&2
              exit 1
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 100m, memory: 32Mi}
            limits: {memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      containers:
        - name: pserver
          image: sluice
          imagePullPolicy: IfNotPresent
          args:
            - pserver
            - --listen=0.0.0.0:6170
            - --metrics-listen=0.0.0.0:9170
            - --trainers=2
            - --server-index=$(POD_NAME)
            - --server-count=2
            - --checkpoint-dir=/checkpoints
            - --checkpoint-every=1000
            # As long as the trainers' --timeout: a pod that moves to another node takes minutes.
            - --heartbeat-timeout=10m
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: SLUICE_TOKEN_FILE, value: /etc/sluice/token}
            # For `sluice status` in this container.
            - {name: SLUICE_SERVERS, value: "pserver-0.pserver:6170,pserver-1.pserver:6170"}
          ports:
            - {name: grpc, containerPort: 6170}
            - {name: metrics, containerPort: 9170}
          # Allows 10 minutes to restore a checkpoint.
          startupProbe: {grpc: {port: 6170}, periodSeconds: 2, failureThreshold: 300}
          readinessProbe: {grpc: {port: 6170}, periodSeconds: 5, timeoutSeconds: 4}
          livenessProbe: {grpc: {port: 6170}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          # The server keeps its variables within 80% of the limit.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: token, mountPath: /etc/sluice, readOnly: true}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: sluice-checkpoints}
        - name: token
          secret: {secretName: sluice-token, defaultMode: 0440}
