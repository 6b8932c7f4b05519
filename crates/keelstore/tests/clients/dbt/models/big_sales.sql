select * from {{ ref('sales') }} where paid > 15
