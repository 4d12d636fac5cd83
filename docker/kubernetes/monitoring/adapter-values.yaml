# Values for the prometheus-adapter Helm chart: they give the autoscaler its metric.
rules:
  custom:
    - seriesQuery: fuseline_ready{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: fuseline_queue_seconds
      # The floor of one call a second makes an idle pod 0, not NaN, and discounts a few stray calls.
      # The last line is for a pod that has had no call yet, and so has no histogram.
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(fuseline_queue_duration_seconds_sum{<<.LabelMatchers>>}[2m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(fuseline_queue_duration_seconds_count{<<.LabelMatchers>>}[2m])), 1)
        or 0 * sum by (<<.GroupBy>>) (fuseline_ready{<<.LabelMatchers>>})
