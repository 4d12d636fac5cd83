apiVersion: v1
kind: Service
metadata:
  name: fuseline
spec:
  # Headless, so the name resolves to every ready pod. A cluster IP would tie each connection to one.
  clusterIP: None
  selector:
    app.kubernetes.io/name: fuseline
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: kubernetes.io/h2c
