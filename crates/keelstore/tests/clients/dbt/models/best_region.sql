{{ config(materialized='materialized_view', indexes=[{'columns': ['region']}]) }}
select region, paid from {{ ref('live_totals') }} order by paid desc, region limit 1
