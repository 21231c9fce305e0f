# An nginx through which followers read each checkpoint from the bucket once. Set STORE in an overlay, and give the
# followers CKPT_SYNC_CACHE=http://ckpt-sync-cache:8080.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [cache.yaml]
configMapGenerator:
  - name: ckpt-sync-cache-nginx
    files: [default.conf.template=nginx.conf.template]
  - name: ckpt-sync-cache
    literals:
      # The address that the followers' own requests go to. nginx needs a full host name.
      - STORE=https://BUCKET.s3.REGION.amazonaws.com
      # Room for two checkpoints, and less than the volume's limit.
      - CACHE_SIZE=80g
