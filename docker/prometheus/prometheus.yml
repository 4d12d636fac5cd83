global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard select on this job's name.
  - job_name: fuseline
    static_configs:
      - targets: ["fuseline:9464"]
