apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - path: service.yaml
  - target: {kind: HorizontalPodAutoscaler, name: agcn}
    patch: '[{"op": "replace", "path": "/spec/maxReplicas", "value": 4}]'
