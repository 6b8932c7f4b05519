SELECT array_remove(ARRAY[1, 2, 1], 1), array_replace(ARRAY[1, 2, 1], 1, 9)
SELECT array_remove(ARRAY[1, NULL], NULL)
SELECT array_length('{}'::int[], 1), (ARRAY[1, 2, 3])[-1]
SELECT NULL::int[] @> '{}', ARRAY[1, NULL] @> ARRAY[NULL::int]
SELECT id FROM customers WHERE NOT 'b2b' = ANY (tags)
SELECT (1, NULL) = (1, NULL), (NULL, NULL) IS NULL
SELECT '{"a":1}'::jsonb || '{"b":2}'
SELECT '{"a":1}'::jsonb = '{"a": 1}', '10'::jsonb > '9'
SELECT '["a"]'::jsonb ? 'a'
SELECT '{"a":1,"a":2}'::jsonb ->> 'a'
SELECT json_object_keys('{"a":1,"b":2}')
SELECT regexp_replace('5', '5', 'US$5'), regexp_replace('b', 'b', '[\&]')
SELECT regexp_match('ab', '(a)(x)?(b)')
SELECT E'a\nb' ~ 'a.b', regexp_replace('ab', 'a|ab', 'x')
SELECT encode('a', 'base64')
SELECT 'a\123'::bytea
SELECT (TIMESTAMPTZ '2024-03-10 12:00+00')::text, 40::float8::text, 12.5::numeric::text, ARRAY[1, 2]::text, concat(true)
SELECT ARRAY[[1, 2]], (1, 'a')
SELECT array_agg(DISTINCT status) FROM orders
SELECT ARRAY[1, NULL] < ARRAY[1, 2]
SELECT 'ab'::char(4)
SELECT id FROM customers WHERE profile @> '{"plan": "pro"}' AND profile ? 'seats' AND profile -> 'langs' ?| ARRAY['tr', 'de']
SELECT id, profile #> '{address,city}', profile #>> '{langs,0}', profile['address']['zip'], profile -> 'langs' -> -1, (profile ->> 'seats')::int, (profile -> 'seats')::int + 1 FROM customers
SELECT a.id, b.id FROM events a JOIN events b ON a.props -> 'n' = b.props -> 'n'
SELECT profile || '{"x": 1}', profile - 'plan', jsonb_set(profile, '{a}', '1'), jsonb_typeof(profile -> 'plan'), jsonb_strip_nulls(profile) FROM customers
SELECT jsonb_build_object('id', id, 'tags', tags, 'born', born), json_build_array(name, vip), to_jsonb(c) - 'profile', row_to_json(ROW(id, name)) FROM customers c
SELECT jsonb_agg(qty ORDER BY id), jsonb_object_agg(id, amount), json_agg(json_build_object('a', note) ORDER BY id) FROM orders
SELECT json_agg(s) FROM (SELECT id, amount / 3 AS third FROM orders ORDER BY id LIMIT 2) s
SELECT id, key, value FROM events, jsonb_each(props)
SELECT id, (jsonb_each_text(props -> 'ab')).* FROM events
SELECT id, sum((item ->> 'qty')::int * (item ->> 'price')::numeric) FROM events, jsonb_array_elements(props -> 'items') item GROUP BY id
SELECT x.* FROM events, jsonb_to_recordset(props -> 'items') AS x (sku text, qty int, price numeric)
SELECT '{"a": 1'::jsonb
SELECT jsonb_array_length('{}')
SELECT 1 = ANY ('{1,NULL}'), 2 = ANY ('{1,NULL}'), 2 <> ALL ('{1,NULL}'), 0 < ALL ('{}'::int[]), NULL = ANY ('{}'::int[]), 1 = ANY (NULL::int[])
SELECT id, 2 = ANY (items), 2 < ALL (items), items && '{1,9}', items[2], items[2:], items || 0, cardinality(items), array_to_string(items, '-', '?') FROM orders
SELECT id FROM customers WHERE email LIKE ANY (ARRAY['%.com', 'T%']) OR 'promo' LIKE ANY (tags) OR name NOT ILIKE ALL ('{%a%,%e%}')
SELECT id FROM orders WHERE (qty, amount) > (3, 100) OR (status, qty) IN (('open', 0), ('paid', 1))
SELECT (1, NULL) < (2, 0), (1, NULL) < (1, 0), (1, NULL) <> (2, NULL), (1, NULL) IS NOT NULL, ROW(1, 'a') IS DISTINCT FROM ROW(1, 'a'), (ROW(1, 2)).f2
SELECT (c).name, (c.*) IS NULL FROM customers c
SELECT ARRAY[[1, 2], [3, 4]], (ARRAY[[1, 2], [3, 4]])[2][1], array_dims('{{1},{2}}'::int[]), ARRAY[1.5, 2], ARRAY[]::text[], ARRAY['a b', '', NULL, 'NULL'], ARRAY[ROW(1, 'x y')]
SELECT ARRAY[[1, 2], [3]]
SELECT array_agg(ARRAY[id, qty] ORDER BY id) FROM orders
SELECT string_to_array(note, ','), regexp_split_to_array(note, '\s+'), split_part(note, ' ', -1), substring(note FROM '#([A-Z])-\d+'), regexp_replace(note, '\d', '#', 'g') FROM orders
SELECT id, regexp_matches(url, '[?&](\w+)=(\w+)', 'g') FROM events
SELECT format('%s is %L in %I, %5s|%-3s|%1$s', name, email, country, id, vip) FROM customers WHERE country IS NOT NULL
SELECT 'abc' SIMILAR TO '%(b|d)%', 'a_c' LIKE 'a#_c' ESCAPE '#', 'a%' LIKE 'a\%', substring('foobar' SIMILAR '%#"o_b#"%' ESCAPE '#'), 'a' || 1 ~ 'a1'
SELECT trim(name), trim(LEADING FROM name), trim(TRAILING 'ey ' FROM name), initcap(name), upper(name), length(name), position('a' IN name), overlay(name PLACING '*' FROM 2 FOR 3), lpad(name, 5), md5(name) FROM customers
SELECT name FROM customers ORDER BY name::text COLLATE "C"
SELECT 'a '::char(3) = 'a', 'abc'::varchar(2), 'a'::char(3) || '|', true::text, 1.0::float8::text, 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid, 'y'::bool, sha256('a')
SELECT concat_ws('-', NULL, 1, 2.50, DATE '2024-01-01'), 'n' || NULL, quote_literal('it''s'), E'\t\u00e9', $$a'b$$, U&'\0041'

-- A JSONB column has one text for each value, however the value arrives.
CREATE TABLE documents (id INT PRIMARY KEY, written JSON, parsed JSONB, many JSONB[], fallback JSONB DEFAULT '{"b":1,"a":2}')
INSERT INTO documents VALUES (1, '{"bb":1,  "a":[1e2,{"y":0,"x":-0.0}]}', '{"bb":1,  "a":[1e2,{"y":0,"x":-0.0}],"bb":"\u00e9\n\/"}', ARRAY['{"b":1,"a":2}'::jsonb])
INSERT INTO documents (id, written, parsed) SELECT 2, parsed, written FROM documents
UPDATE documents SET many = '{"[1,2]",null}' WHERE id = 2
SELECT *, parsed::text, parsed ->> 'a', written ->> 'a', length(parsed::text), pg_typeof(parsed)::text FROM documents ORDER BY id
SELECT column_name::text, data_type::text FROM information_schema.columns WHERE table_name = 'documents' ORDER BY ordinal_position
INSERT INTO documents (id, parsed) VALUES (3, '{"a":}')
DROP TABLE documents
SELECT '[1e0, 1.50e1, 1.5e3, 15e-1, 15e-4, -1.20E+1, 0e5, -0e-2, 0.001e2, 0.001e5, -0, 100e-2, 1e1000]'::jsonb
SELECT '[[], {}, [[]], {"": {}}, "\u0001\t\"\\"]'::jsonb, ' 1 '::jsonb, '"a"'::jsonb, 'null'::jsonb
SELECT '[1] 2'::jsonb
