# An application whose pods each carry Envoy and Tidegate. They share their counts in Redis.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shop

resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - network-policy.yaml
  - ../redis # Remove it if you have a Redis, and set TIDEGATE_STORE.

images:
  - { name: tidegate, newName: registry.example.com/tidegate, newTag: 0.1.0 }

configMapGenerator:
  - name: tidegate-policies
    files: [policy.yaml]
    # The name stays, so an edit is reloaded and restarts no pod.
    options: { disableNameSuffixHash: true }
  # Envoy reads this once, so an edit changes the name and rolls the pods.
  - name: envoy
    files: [envoy.yaml]
