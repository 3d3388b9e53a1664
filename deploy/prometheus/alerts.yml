# Alert rules for `gpuferry serve --metrics`. GpuferryDown expects the scrape job to be named gpuferry.
groups:
  - name: gpuferry
    rules:
      - alert: GpuferryDown
        expr: up{job="gpuferry"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The daemon on {{ $labels.instance }} does not answer; see its log."
      - alert: GpuferryStalled
        expr: gpuferry_longest_stall_seconds > 30
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "A transfer on {{ $labels.instance }} is stuck; run gpuferry status --inflight."
      - alert: GpuferryDriveErrors
        expr: increase(gpuferry_errors_total{cause=~"io|no_space"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Transfers on drive {{ $labels.drive }} fail with {{ $labels.cause }}."
      - alert: GpuferryFallingBack
        expr: >-
          sum by (instance, drive, kind) (rate(gpuferry_fallbacks_total[10m]))
          > on (instance, drive) group_left 0.5 * sum by (instance, drive) (rate(gpuferry_transfers_total[10m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most transfers on drive {{ $labels.drive }} fall back: {{ $labels.kind }}."
      - alert: GpuferryCacheFailing
        expr: gpuferry_cache_failing > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A cache directory on {{ $labels.instance }} is full or failing; gpuferry status says why."
      - alert: GpuferryLongQueue
        expr: >-
          histogram_quantile(0.5, sum by (instance, drive, le) (rate(gpuferry_stage_seconds_bucket{stage="queued"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most transfers wait over a second for drive {{ $labels.drive }}; gpuferry top shows for whom."
