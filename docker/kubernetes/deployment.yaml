apiVersion: apps/v1
kind: Deployment
metadata:
  name: fuseline
spec:
  # No `replicas`: the autoscaler owns it, and each apply would set it back.
  selector:
    matchLabels:
      app.kubernetes.io/name: fuseline
  strategy:
    rollingUpdate:
      maxSurge: 1
      # With 0, a rollout would wait for ever in a cluster with no spare GPU.
      maxUnavailable: 1
  progressDeadlineSeconds: 1800
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fuseline
    spec:
      # The two drain times below, and 10 s to spare.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      # They would set FUSELINE_* variables, which are the server's flags.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: fuseline
      containers:
        - name: server
          image: fuseline
          env:
            - name: FUSELINE_CONFIG
              value: /etc/fuseline/layers.yaml
            # Calls are still taken while DNS and proxies forget the pod.
            - name: FUSELINE_DRAIN_DELAY
              value: "10"
            - name: FUSELINE_DRAIN_TIMEOUT
              value: "20"
            # With no CPU limit, the default would follow the node's cores and not the request below.
            - name: FUSELINE_FRONT_ENDS
              value: "4"
            # No client shares the pod.
            - name: FUSELINE_MAX_SHARED_MEMORY_BYTES
              value: "0"
            - name: FUSELINE_LOG_FORMAT
              value: json
          ports:
            - name: grpc
              containerPort: 50051
            - name: metrics
              containerPort: 9464
          resources:
            requests:
              cpu: "5"
              memory: 8Gi
            # No CPU limit: throttling the engine would stall every call at once.
            limits:
              memory: 8Gi
              nvidia.com/gpu: 1
          # Health is NOT_SERVING while the layers load, which may take ten minutes before this gives up.
          startupProbe:
            grpc:
              port: 50051
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc:
              port: 50051
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # Patient, because restarting a busy replica moves its load to the others.
          livenessProbe:
            grpc:
              port: 50051
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: layers
              mountPath: /etc/fuseline
              readOnly: true
            - name: weights
              mountPath: /weights
              readOnly: true
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: layers
          configMap:
            name: fuseline-layers
        - name: weights
          persistentVolumeClaim:
            claimName: fuseline-weights
            readOnly: true
        - name: tmp
          emptyDir: {}
