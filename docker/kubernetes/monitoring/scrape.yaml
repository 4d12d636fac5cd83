# For the cluster's Prometheus: under scrape_configs, or as the Prometheus Operator's additionalScrapeConfigs.
- job_name: fuseline
  scrape_interval: 15s
  # Pods and not the Service, which leaves out those that are loading or draining.
  kubernetes_sd_configs:
    - role: pod
      selectors:
        - role: pod
          label: app.kubernetes.io/name=fuseline
          field: status.phase=Running
  relabel_configs:
    - source_labels: [__meta_kubernetes_pod_container_port_name]
      regex: metrics
      action: keep
    - source_labels: [__meta_kubernetes_namespace]
      target_label: namespace
    - source_labels: [__meta_kubernetes_pod_name]
      target_label: pod
    - source_labels: [__meta_kubernetes_pod_name]
      target_label: instance
