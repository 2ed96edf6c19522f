# `kubectl apply -k deploy/kubernetes`. docs/kubernetes.md says what to set first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
  - sandboxes.yaml
images:
  - name: atoll-server
    newName: atoll-server # where you pushed it
    newTag: latest
