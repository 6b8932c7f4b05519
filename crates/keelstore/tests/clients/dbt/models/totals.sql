{{ config(materialized='table') }}
select region, count(*) as sales, sum(paid) as paid, avg(tax) as tax
from {{ ref('sales') }} group by 1
