# For `promtool test rules`: all is well for twenty minutes, and then each alert has its cause.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: up{job="keelstore",instance="a"}
        values: 1x20 0x20
      - series: keelstore_catalog_unavailable{instance="a"}
        values: 0x20 1x20
      - series: keelstore_shards_unavailable{table="t"}
        values: 0x20 2x20
      - series: keelstore_replicas_missing{table="t"}
        values: 0x20 1x20
      - series: keelstore_source_failed{source="s"}
        values: 0x20 1x20
      - series: keelstore_source_retrying{source="s"}
        values: 0x20 1x20
      - series: keelstore_source_lag_records{source="s"}
        values: 5000x20 2000000x20
      - series: keelstore_events_total{table="t",outcome="rejected"}
        values: 7x20 8+1x20
      - series: keelstore_events_total{table="u",outcome="written"}
        values: 0+9x41
      - series: keelstore_mirror_failed{mirror="m"}
        values: 0x20 1x20
      - series: keelstore_mirror_retained_bytes{mirror="m"}
        values: 90000000x20 6000000000x20
      - series: keelstore_mirror_lag_seconds{mirror="m"}
        values: 1x20 61+60x20
      - series: keelstore_mirror_tables{mirror="m",state="stopped"}
        values: 0x20 1x20
      - series: keelstore_mirror_tables{mirror="m",state="following"}
        values: 9x41
      - series: keelstore_sink_failed{sink="s"}
        values: 0x20 1x20
      - series: keelstore_sink_lag_seconds{sink="s"}
        values: 170x20 200+60x20
      - series: keelstore_sink_interval_seconds{sink="s"}
        values: 60x41
      - series: keelstore_backup_age_seconds{url="b"}
        values: 700x20 1300+60x20
      - series: keelstore_backup_schedule_seconds{url="b"}
        values: 600x41
      - series: keelstore_replication_failed{replication="r"}
        values: 0x20 1x20
      - series: keelstore_replication_lag_seconds{replication="r"}
        values: 1x20 61+60x20
      - series: keelstore_checkpoint_failures_total{table="t"}
        values: 3x20 4+1x20
      - series: keelstore_disk_free_bytes{instance="a"}
        values: 9000000000x20 1000000000x20
    promql_expr_test:
      - expr: ALERTS
        eval_time: 20m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - labels: '{alertname="KeelstoreDown"}'
            value: 1
          - labels: '{alertname="KeelstoreCatalogUnavailable"}'
            value: 1
          - labels: '{alertname="KeelstoreShardsUnavailable"}'
            value: 1
          - labels: '{alertname="KeelstoreReplicasMissing"}'
            value: 1
          - labels: '{alertname="KeelstoreSourceFailed"}'
            value: 1
          - labels: '{alertname="KeelstoreSourceRetrying"}'
            value: 1
          - labels: '{alertname="KeelstoreSourceBehind"}'
            value: 1
          - labels: '{alertname="KeelstoreRejects"}'
            value: 1
          - labels: '{alertname="KeelstoreMirrorFailed"}'
            value: 1
          - labels: '{alertname="KeelstoreMirrorRetainsLog"}'
            value: 1
          - labels: '{alertname="KeelstoreMirrorBehind"}'
            value: 1
          - labels: '{alertname="KeelstoreMirrorTableStopped"}'
            value: 1
          - labels: '{alertname="KeelstoreSinkFailed"}'
            value: 1
          - labels: '{alertname="KeelstoreSinkBehind"}'
            value: 1
          - labels: '{alertname="KeelstoreBackupOverdue"}'
            value: 1
          - labels: '{alertname="KeelstoreReplicationFailed"}'
            value: 1
          - labels: '{alertname="KeelstoreReplicationBehind"}'
            value: 1
          - labels: '{alertname="KeelstoreCheckpointsFail"}'
            value: 1
          - labels: '{alertname="KeelstoreDiskLow"}'
            value: 1
