# Example alerts for Prometheus, to be tuned. docs/monitoring.md explains the metrics.
groups:
  - name: keelstore
    rules:
      - alert: KeelstoreDown
        expr: up{job="keelstore"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: KeelstoreCatalogUnavailable
        expr: keelstore_catalog_unavailable == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read the catalog"
      - alert: KeelstoreShardsUnavailable
        expr: max by (table) (keelstore_shards_unavailable) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.table }} has shards that no replica serves"
      - alert: KeelstoreReplicasMissing
        expr: max by (table) (keelstore_replicas_missing) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} has fewer replicas than it wants"
      - alert: KeelstoreSourceFailed
        expr: max by (source) (keelstore_source_failed) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.source }} has stopped; system.sources has the error"
      - alert: KeelstoreSourceRetrying
        expr: max by (source) (keelstore_source_retrying) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} is waiting out an outage"
      - alert: KeelstoreSourceBehind
        expr: max by (source) (keelstore_source_lag_records) > 1000000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} is over a million records behind"
      - alert: KeelstoreRejects
        expr: sum by (table) (increase(keelstore_events_total{outcome="rejected"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} rejects records; system.rejects has the reasons"
      - alert: KeelstoreMirrorFailed
        expr: max by (mirror) (keelstore_mirror_failed) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.mirror }} has stopped; system.mirrors has the error"
      - alert: KeelstoreMirrorRetainsLog
        expr: max by (mirror) (keelstore_mirror_retained_bytes) > 5e9
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "the source keeps over 5 GB of log for {{ $labels.mirror }}"
      - alert: KeelstoreMirrorBehind
        expr: max by (mirror) (keelstore_mirror_lag_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.mirror }} is over a minute behind"
      - alert: KeelstoreMirrorTableStopped
        expr: max by (mirror) (keelstore_mirror_tables{state="stopped"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.mirror }} does not follow a table; see system.mirror_tables"
      - alert: KeelstoreSinkFailed
        expr: max by (sink) (keelstore_sink_failed) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.sink }} has stopped; system.sinks has the error"
      - alert: KeelstoreSinkBehind
        expr: >-
          max by (sink) (keelstore_sink_retrying) == 1
          or max by (sink) (keelstore_sink_lag_seconds - 2 * keelstore_sink_interval_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.sink }} does not keep up with its table; see system.sinks"
      - alert: KeelstoreBackupOverdue
        expr: min by (url) (keelstore_backup_age_seconds) > 2 * max by (url) (keelstore_backup_schedule_seconds)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.url }} has missed a backup; system.backups has the error"
      - alert: KeelstoreReplicationFailed
        expr: max by (replication) (keelstore_replication_failed) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.replication }} has stopped; system.replications has the error"
      - alert: KeelstoreReplicationBehind
        expr: max by (replication) (keelstore_replication_lag_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replication }} is over a minute behind"
      - alert: KeelstoreCheckpointsFail
        expr: increase(keelstore_checkpoint_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} cannot be flushed or compacted; the log has the error"
      - alert: KeelstoreDiskLow
        expr: keelstore_disk_free_bytes < 5e9
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has under 5 GB of disk left"
