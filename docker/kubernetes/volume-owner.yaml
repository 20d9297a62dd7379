# Gives the checkpoint volume to the servers' user, for storage that ignores fsGroup. It runs as
# root, so it is not in kustomization.yaml. Apply it once, if the servers' pods ask for it:
#
#   kubectl apply -f docker/kubernetes/volume-owner.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: sluice-volume-owner
spec:
  backoffLimit: 2
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: chown
          image: debian:12-slim
          command: [chown, "10001:10001", /checkpoints]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: sluice-checkpoints}
