# Separate from the base, since it needs the training image and writes to the project's volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [cronjob.yaml]
