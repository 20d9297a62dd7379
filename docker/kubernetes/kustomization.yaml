# 2 servers and 2 trainers. Name your image below, and then, from the top of the repository:
#
#   openssl rand -hex 32 >docker/kubernetes/token
#   kubectl apply -k docker/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [pservers.yaml, trainers.yaml]
images:
  - name: sluice
    newName: sluice
    newTag: 0.2.0
secretGenerator:
  - name: sluice-token
    files: [token]
    options: {disableNameSuffixHash: true}
