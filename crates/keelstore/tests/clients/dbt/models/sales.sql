select s.id, r.name as region, s.paid, s.paid * r.rate as tax, s.updated_at
from {{ source('raw', 'sales') }} s join {{ ref('regions') }} r on r.id = s.region
