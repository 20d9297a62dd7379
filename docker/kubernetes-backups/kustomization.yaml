# The job of ../kubernetes as a cluster with backups. It needs an etcd: name yours in pservers.yaml.
# Prepare ../kubernetes as it says, and then, from the top of the repository:
#
#   kubectl create secret generic sluice-etcd --from-file=ca.pem --from-file=client.pem \
#     --from-file=client.key
#   kubectl apply -k docker/kubernetes-backups
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes, disruption-budget.yaml]
patches:
  - path: pservers.yaml
