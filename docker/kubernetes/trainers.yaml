# Each trainer takes its rank from JOB_COMPLETION_INDEX, which Kubernetes sets.
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 2 # Also in parallelism, SLUICE_WORLD and the servers' --trainers.
  parallelism: 2
  backoffLimit: 10
  template:
    metadata:
      labels: {app.kubernetes.io/name: sluice, app.kubernetes.io/component: trainer}
    spec:
      # A trainer that starts again rejoins the job.
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: sluice
          imagePullPolicy: IfNotPresent
          # Trains on a generated click log. For your data, mount it and add --train and --test.
          args: [trainer, --timeout=10m]
          env:
            - {name: SLUICE_WORLD, value: "2"}
            - {name: SLUICE_SERVERS, value: "pserver-0.pserver:6170,pserver-1.pserver:6170"}
            # With --strategy=hybrid, the trainers ask for the checkpoints.
            - {name: SLUICE_CHECKPOINT_EVERY, value: "1000"}
            - {name: SLUICE_TOKEN_FILE, value: /etc/sluice/token}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: token, mountPath: /etc/sluice, readOnly: true}
      volumes:
        - name: token
          secret: {secretName: sluice-token, defaultMode: 0440}
