snapshots:
  - name: by_time
    relation: ref('sales')
    config: { unique_key: id, strategy: timestamp, updated_at: updated_at, hard_deletes: invalidate }
  - name: by_value
    relation: ref('sales')
    config: { unique_key: id, strategy: check, check_cols: [paid] }
