# The trainer's container as it is, beside a sidecar. The Job succeeds even if the last upload fails;
# ../trainer mends that. Your overlay supplies the ConfigMap `ckpt-sync`, as ../example does.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
components: [../components/sidecar]
