# Separate from the base, so that a deployment does not rebuild the graph.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
