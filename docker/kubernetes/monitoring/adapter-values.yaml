# Values for the prometheus-adapter Helm chart: they give the autoscaler its metric.
rules:
  custom:
    - seriesQuery: fuseline_queue_duration_seconds_count{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: fuseline_queue_seconds
      # The floor of one call a second makes an idle pod 0, not NaN, and discounts a few stray calls.
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(fuseline_queue_duration_seconds_sum{<<.LabelMatchers>>}[2m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(fuseline_queue_duration_seconds_count{<<.LabelMatchers>>}[2m])), 1)
