# Push the gpu target to your registry and name it below, then:
#   kubectl create secret generic vllm-aici --from-literal=api-key=SECRET
#   kubectl apply -f docker/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-aici
spec:
  # An answer to `ask` must reach the pod that holds its run, so more replicas need sticky routing.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: vllm-aici }
  template:
    metadata:
      labels: { app: vllm-aici }
    spec:
      automountServiceAccountToken: false
      # The Service's VLLM_AICI_* variables would land among vLLM's own settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: registry.example.com/vllm-aici:pyvm-latest
          args: [HuggingFaceTB/SmolLM2-135M-Instruct]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: { name: vllm-aici, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            limits: { nvidia.com/gpu: 1, memory: 16Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          startupProbe:
            httpGet: { path: /health, port: http }
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          volumeMounts:
            - { name: home, mountPath: /home/aici }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: home
          persistentVolumeClaim: { claimName: vllm-aici }
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 4Gi }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-aici
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 50Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-aici
spec:
  selector: { app: vllm-aici }
  ports:
    - { name: http, port: 8000, targetPort: http }
