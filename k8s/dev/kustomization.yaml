# MinIO, and stand-ins for a trainer and a worker. The bucket goes with MinIO's pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../trainer, ../worker, ../../examples, minio.yaml]
components: [../components/secret]
images:
  - { name: trainer, newName: busybox, newTag: "1.37" }
  - { name: worker, newName: busybox, newTag: "1.37" }
configMapGenerator:
  - name: ckpt-sync
    literals:
      - RUN_URL=s3://demo/run-1
      - AWS_ENDPOINT_URL=http://minio:9000
      - AWS_EC2_METADATA_DISABLED=true
      - CKPT_SYNC_CREATE_BUCKET=true
      - CKPT_SYNC_KEEP=5
secretGenerator:
  - name: ckpt-sync
    literals:
      - AWS_ACCESS_KEY_ID=developer
      - AWS_SECRET_ACCESS_KEY=developer-password
patches:
  - path: stand-ins.yaml
