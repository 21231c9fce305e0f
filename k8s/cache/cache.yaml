apiVersion: apps/v1
kind: Deployment
metadata:
  name: ckpt-sync-cache
spec:
  # Each replica reads each checkpoint from the bucket once.
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: ckpt-sync-cache }
  template:
    metadata:
      labels: { app.kubernetes.io/name: ckpt-sync-cache }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 101
        fsGroup: 101
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: nginx
          image: nginxinc/nginx-unprivileged:1.28-alpine
          envFrom:
            - configMapRef: { name: ckpt-sync-cache }
          env:
            - { name: LISTEN, value: "8080" }
            - { name: CACHE_DIR, value: /cache }
            # Has the image set NGINX_LOCAL_RESOLVERS to the pod's name server.
            - { name: NGINX_ENTRYPOINT_LOCAL_RESOLVERS, value: "1" }
          ports:
            - { name: http, containerPort: 8080 }
          readinessProbe:
            tcpSocket: { port: http }
          resources:
            requests: { cpu: "1", memory: 512Mi, ephemeral-storage: 100Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: nginx, mountPath: /etc/nginx/templates }
      volumes:
        - name: cache
          emptyDir: { sizeLimit: 100Gi }
        - name: nginx
          configMap: { name: ckpt-sync-cache-nginx }
---
apiVersion: v1
kind: Service
metadata:
  name: ckpt-sync-cache
spec:
  selector: { app.kubernetes.io/name: ckpt-sync-cache }
  ports:
    - { port: 8080, targetPort: http }
