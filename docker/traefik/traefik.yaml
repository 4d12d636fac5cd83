# Traefik in front of the replicas in replicas.yaml. From this folder: traefik --configFile traefik.yaml
global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  grpc:
    address: 127.0.0.1:50051
    transport:
      respondingTimeouts:
        # The default of 60 s covers a whole request, and would cut off a long upload or stream.
        readTimeout: 0

providers:
  file:
    filename: replicas.yaml
