apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pserver
spec:
  # A rolling update waits this long for a server's new copies before it stops the next server.
  minReadySeconds: 60
  template:
    spec:
      # A backup on its primary's node would be lost with it.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: sluice, app.kubernetes.io/component: pserver}
      containers:
        - name: pserver
          # The cluster forms from the servers that the trainers list. Further replicas are spares.
          args:
            - pserver
            - --listen=0.0.0.0:6170
            - --advertise=$(POD_NAME).pserver:6170
            - --metrics-listen=0.0.0.0:9170
            - --trainers=2
            - --checkpoint-dir=/checkpoints
            - --checkpoint-every=1000
            - --heartbeat-timeout=10m
            - --backups=1
            - --cluster=etcd://etcd:2379/sluice/my-job
            - --etcd-ca=/etc/etcd/ca.pem
            - --etcd-cert=/etc/etcd/client.pem
            - --etcd-key=/etc/etcd/client.key
          volumeMounts:
            - {name: etcd, mountPath: /etc/etcd, readOnly: true}
      volumes:
        - name: etcd
          secret: {secretName: sluice-etcd, defaultMode: 0440}
