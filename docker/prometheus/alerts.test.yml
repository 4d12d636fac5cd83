# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the service is down only when no replica is ready
    interval: 1m
    input_series:
      - {series: 'fuseline_ready{job="fuseline", instance="a"}', values: 1x4 stale}
      - {series: 'fuseline_ready{job="fuseline", instance="b"}', values: 1x9 0x10}
    alert_rule_test:
      - {alertname: FuselineDown, eval_time: 11m}
      - alertname: FuselineDown
        eval_time: 12m
        exp_alerts: &down
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No replica is taking calls.}

  - name: so it is with no target at all
    interval: 1m
    alert_rule_test:
      - {alertname: FuselineDown, eval_time: 2m, exp_alerts: *down}

  - name: a replica that crashes as it loads is down throughout, and a slow start is not
    interval: 1m
    input_series:
      - {series: 'up{job="fuseline", instance="crashing"}', values: 0 1 0 1 0 1 0 1 0 1 0}
      - {series: 'fuseline_ready{job="fuseline", instance="crashing"}', values: _ 0 stale 0 stale 0 stale 0 stale 0 stale}
      - {series: 'up{job="fuseline", instance="slow"}', values: 1x10}
      - {series: 'fuseline_ready{job="fuseline", instance="slow"}', values: 0x8 1 1}
      - {series: 'up{job="another", instance="c"}', values: 0x10}
    alert_rule_test:
      - {alertname: FuselineReplicaDown, eval_time: 9m}
      - alertname: FuselineReplicaDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: fuseline, instance: crashing}
            exp_annotations: {summary: "crashing is unreachable, or still loading."}

  - name: three restarts are too many
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="fuseline", instance="a"}', values: 1x4 2x4 3x4 4x40}
    alert_rule_test:
      - {alertname: FuselineRestarting, eval_time: 14m}
      - alertname: FuselineRestarting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: fuseline, instance: a}
            exp_annotations: {summary: a restarted 3 times in 30 minutes.}
      - {alertname: FuselineRestarting, eval_time: 40m}

  - name: errors are a share of all replicas' calls to a layer, and shedding of one replica's
    interval: 15s
    input_series:
      - {series: 'fuseline_requests_total{job="fuseline", instance="a", method="TopK", layer="fc", code="OK"}', values: 0+70x60}
      - {series: 'fuseline_requests_total{job="fuseline", instance="a", method="TopK", layer="fc", code="INTERNAL"}', values: 0+10x60}
      - {series: 'fuseline_requests_total{job="fuseline", instance="a", method="TopK", layer="fc", code="RESOURCE_EXHAUSTED"}', values: 0+20x60}
      - {series: 'fuseline_requests_total{job="fuseline", instance="b", method="MatVec", layer="fc", code="OK"}', values: 0+100x60}
    alert_rule_test:
      - {alertname: FuselineErrorRate, eval_time: 5m}
      - {alertname: FuselineShedding, eval_time: 5m}
      - alertname: FuselineErrorRate
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, layer: fc}
            exp_annotations: {summary: 5% of calls to fc fail through no fault of the caller.}
      - alertname: FuselineShedding
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a refuses 20% of calls as over a limit.}

  - name: callers' mistakes, refused streams and the burst of a drain wake nobody
    interval: 15s
    input_series:
      - {series: 'fuseline_requests_total{job="fuseline", instance="a", method="TopK", layer="fc", code="OK"}', values: 0+10x60}
      - {series: 'fuseline_requests_total{job="fuseline", instance="a", method="TopK", layer="fc", code="INVALID_ARGUMENT"}', values: 0+90x60}
      - {series: 'fuseline_requests_total{job="fuseline", instance="a", method="TopK", layer="fc", code="UNAVAILABLE"}', values: 0x3 0+500x4 2000x50}
      - {series: 'fuseline_requests_total{job="fuseline", instance="a", method="Stream", layer="(none)", code="UNAVAILABLE"}', values: 0+90x60}
      - {series: 'fuseline_requests_total{job="fuseline", instance="a", method="Allocate", layer="(none)", code="RESOURCE_EXHAUSTED"}', values: 0+90x60}
    alert_rule_test:
      - {alertname: FuselineErrorRate, eval_time: 6m}
      - {alertname: FuselineErrorRate, eval_time: 7m}
      - {alertname: FuselineShedding, eval_time: 7m}

  - name: slow calls fire, and slow uploads do not
    interval: 1m
    input_series:
      - {series: 'fuseline_request_duration_seconds_bucket{job="fuseline", method="MatVec", layer="slow", le="1.0"}', values: 0+97x15}
      - {series: 'fuseline_request_duration_seconds_bucket{job="fuseline", method="MatVec", layer="slow", le="2.5"}', values: 0+100x15}
      - {series: 'fuseline_request_duration_seconds_bucket{job="fuseline", method="MatVec", layer="slow", le="+Inf"}', values: 0+100x15}
      - {series: 'fuseline_request_duration_seconds_bucket{job="fuseline", method="PutLayer", layer="large", le="1.0"}', values: 0x15}
      - {series: 'fuseline_request_duration_seconds_bucket{job="fuseline", method="PutLayer", layer="large", le="2.5"}', values: 0+1x15}
      - {series: 'fuseline_request_duration_seconds_bucket{job="fuseline", method="PutLayer", layer="large", le="+Inf"}', values: 0+1x15}
    alert_rule_test:
      - {alertname: FuselineSlowCalls, eval_time: 10m}
      - alertname: FuselineSlowCalls
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, layer: slow}
            exp_annotations: {summary: The p99 of calls to slow is 2s.}

  - name: a full GPU, and none
    interval: 1m
    input_series:
      - {series: 'fuseline_gpu_memory_total_bytes{job="fuseline", instance="a"}', values: 100x20}
      - {series: 'fuseline_gpu_memory_used_bytes{job="fuseline", instance="a"}', values: 94x4 97x15}
      - {series: 'fuseline_serving_on_cpu{job="fuseline", instance="a"}', values: 0x20}
      - {series: 'fuseline_serving_on_cpu{job="fuseline", instance="b"}', values: 1x20}
    alert_rule_test:
      - {alertname: FuselineGpuMemory, eval_time: 14m}
      - alertname: FuselineGpuMemory
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: fuseline, instance: a}
            exp_annotations: {summary: The GPU of a is 97% full.}
      - alertname: FuselineServingOnCpu
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: fuseline, instance: b}
            exp_annotations: {summary: b runs its layers on the CPU.}

  - name: ready replicas must have the same layers, and one that is loading need not
    interval: 1m
    input_series:
      - {series: 'fuseline_ready{job="fuseline", instance="a"}', values: 1x30}
      - {series: 'fuseline_ready{job="fuseline", instance="b"}', values: 1x30}
      - {series: 'fuseline_ready{job="fuseline", instance="loading"}', values: 0x30}
      - {series: 'fuseline_layer_info{job="fuseline", instance="a", layer="same", version="1"}', values: 1x30}
      - {series: 'fuseline_layer_info{job="fuseline", instance="b", layer="same", version="1"}', values: 1x30}
      - {series: 'fuseline_layer_info{job="fuseline", instance="a", layer="changed", version="1"}', values: 1x30}
      - {series: 'fuseline_layer_info{job="fuseline", instance="b", layer="changed", version="2"}', values: 1x30}
      - {series: 'fuseline_layer_info{job="fuseline", instance="loading", layer="changed", version="2"}', values: 1x30}
      - {series: 'fuseline_layer_info{job="fuseline", instance="a", layer="uploaded", version="1"}', values: 1x30}
    alert_rule_test:
      - {alertname: FuselineReplicasDisagree, eval_time: 29m}
      - alertname: FuselineReplicasDisagree
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, layer: changed}
            exp_annotations: {summary: "Some replicas lack changed, or serve another version of it."}
          - exp_labels: {severity: warning, layer: uploaded}
            exp_annotations: {summary: "Some replicas lack uploaded, or serve another version of it."}
