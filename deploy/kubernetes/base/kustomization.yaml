# It needs the Secret `agcn`, which is not here so that no password has a default. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [service.yaml, scaling.yaml, redis.yaml, project.yaml]
