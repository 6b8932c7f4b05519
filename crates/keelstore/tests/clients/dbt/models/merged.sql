{{ config(materialized='incremental', incremental_strategy='merge', unique_key='id') }}
select * from {{ ref('sales') }}
{% if is_incremental() %}
where updated_at > (select max(updated_at) from {{ this }})
{% endif %}
