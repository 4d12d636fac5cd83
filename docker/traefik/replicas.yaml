http:
  routers:
    fuseline:
      rule: PathPrefix(`/`)
      service: fuseline
  services:
    fuseline:
      loadBalancer:
        serversTransport: fuseline
        # h2c is HTTP/2 without TLS.
        servers:
          - url: h2c://127.0.0.1:50061
          - url: h2c://127.0.0.1:50062
          - url: h2c://127.0.0.1:50063
        # Give the replicas a --drain-delay longer than these two together.
        healthCheck:
          mode: grpc
          interval: 1s
          timeout: 3s
  serversTransports:
    fuseline:
      # A host that vanishes closes no connection. Without pings its calls would wait out their deadlines.
      forwardingTimeouts:
        dialTimeout: 5s
        readIdleTimeout: 10s
        pingTimeout: 10s
