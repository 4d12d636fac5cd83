apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: fuseline
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: fuseline
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # Mean time in the queue, from monitoring/adapter-values.yaml. GPU use would mislead: a batching server
    # keeps its GPU busy long before it is full.
    - type: Pods
      pods:
        metric:
          name: fuseline_queue_seconds
        target:
          type: AverageValue
          averageValue: 10m # 10 ms
  # Queue time grows much faster than load, so its ratio to the target overstates the need. Go by single pods.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - type: Pods
          value: 1
          periodSeconds: 120
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - type: Pods
          value: 1
          periodSeconds: 300
