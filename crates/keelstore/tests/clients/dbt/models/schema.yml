sources:
  - name: raw
    schema: public
    tables:
      - name: sales
models:
  - name: sales
    description: Each sale, with its region's tax
    columns:
      - name: id
        description: The sale's number
        data_tests: [unique, not_null]
  - name: totals
    description: Sales by region
    columns:
      - name: region
        data_tests:
          - relationships:
              arguments: { to: "ref('regions')", field: name }
          - accepted_values:
              arguments: { values: [North, "South, far"] }
