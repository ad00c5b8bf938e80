apiVersion: apps/v1
kind: Deployment
metadata:
  name: llamasrv
spec:
  replicas: 2
  progressDeadlineSeconds: 2400 # longer than the start-up probe waits
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: llamasrv}
  template:
    metadata:
      labels: {app.kubernetes.io/name: llamasrv}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 135 # the pause before the signal, the drain, and time to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity: # pods on one node share its memory bandwidth, and its failures
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: llamasrv}
      containers:
        - name: llamasrv
          image: llamasrv:cpu # built from docker/Dockerfile, and pushed to your registry
          env:
            - {name: LLAMA_ARG_HF_REPO, value: bartowski/Llama-3.2-3B-Instruct-GGUF}
            - {name: LLAMA_ARG_CTX_SIZE, value: "32768"}
            - {name: LLAMA_ARG_N_PARALLEL, value: "4"}
            - {name: LLAMA_ARG_DRAIN_TIMEOUT, value: "120"}
            - {name: LLAMA_ARG_ENDPOINT_METRICS, value: "1"}
            - name: LLAMA_API_KEY
              valueFrom:
                secretKeyRef: {name: llamasrv, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          resources: # the server fits its threads and its cache to the limits
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          startupProbe: # 503 while the model downloads, loads and compiles
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe: # load never fails it; a hung process or a GPU fault does
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop: # the signal makes new requests fail, so it waits until the Service sends no more
              sleep: {seconds: 10}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}} # the downloaded model and the compiled kernels
