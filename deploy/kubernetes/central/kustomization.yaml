# Tidegate as a service for all of a cluster's proxies.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tidegate

resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - network-policy.yaml
  - ../redis # Remove it if you have a Redis, and set TIDEGATE_STORE.

images:
  - { name: tidegate, newName: registry.example.com/tidegate, newTag: 0.1.0 }

configMapGenerator:
  - name: tidegate-policies
    files: [policy.yaml]
    # The name stays, so an edit is reloaded and restarts no pod.
    options: { disableNameSuffixHash: true }
