{{ config(materialized='materialized_view') }}
select region, sum(paid) as paid from {{ source('raw', 'sales') }} group by 1
