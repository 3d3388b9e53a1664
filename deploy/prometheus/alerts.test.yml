# promtool test rules alerts.test.yml: every alert fires for the sick daemon, and none for the healthy one.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="gpuferry", instance="sick"}', values: "0x20"}
      - {series: 'up{job="gpuferry", instance="well"}', values: "1x20"}
      - {series: 'gpuferry_longest_stall_seconds{instance="sick"}', values: "0+60x20"}
      - {series: 'gpuferry_longest_stall_seconds{instance="well"}', values: "2x20"}
      - {series: 'gpuferry_errors_total{instance="sick", drive="d", cause="io"}', values: "0+1x20"}
      - {series: 'gpuferry_errors_total{instance="well", drive="d", cause="not_found"}', values: "0+1x20"}
      - {series: 'gpuferry_transfers_total{instance="sick", drive="d"}', values: "0+10x20"}
      - {series: 'gpuferry_transfers_total{instance="well", drive="d"}', values: "0+100x20"}
      - {series: 'gpuferry_fallbacks_total{instance="sick", drive="d", kind="no_gds"}', values: "0+9x20"}
      - {series: 'gpuferry_fallbacks_total{instance="well", drive="d", kind="no_gds"}', values: "0+9x20"}
      - {series: 'gpuferry_stage_seconds_bucket{instance="sick", drive="d", stage="queued", le="1.6384"}', values: "0+1x20"}
      - {series: 'gpuferry_stage_seconds_bucket{instance="sick", drive="d", stage="queued", le="+Inf"}', values: "0+10x20"}
      - {series: 'gpuferry_cache_failing{instance="sick", directory="0"}', values: "1x20"}
      - {series: 'gpuferry_cache_failing{instance="well", directory="0"}', values: "0x20"}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="sick"}', value: 6}
