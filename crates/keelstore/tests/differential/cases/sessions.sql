DECLARE c CURSOR FOR SELECT 1
BEGIN
DECLARE c CURSOR FOR SELECT id FROM orders ORDER BY id
DECLARE held NO SCROLL CURSOR WITH HOLD FOR SELECT g FROM generate_series(1, 20000) g
FETCH 2 FROM c
FETCH NEXT IN c
MOVE FORWARD 3 c
FETCH c
FETCH 1 held
SELECT name, is_holdable FROM pg_cursors
FETCH ALL c
FETCH c
COMMIT
FETCH c
MOVE 19990 held
FETCH FORWARD 100 FROM held
CLOSE held
CLOSE held
PREPARE by_id (INT, TEXT) AS SELECT id, $2 FROM orders WHERE id = $1
PREPARE by_id AS SELECT 1
PREPARE broken AS SELECT missing FROM orders
PREPARE later AS SELECT count(*) FROM orders WHERE qty > $1
EXECUTE by_id (1 + 1, 'it''s')
EXECUTE by_id ('3', NULL)
EXECUTE by_id (1)
EXECUTE later (2)
SELECT name FROM pg_prepared_statements
DEALLOCATE later
EXECUTE later (2)
SELECT current_setting('app.seller_id')
SELECT current_setting('app.seller_id', true)
SET app.seller_id = 7
SHOW app.seller_id
SELECT count(*) FROM orders WHERE customer_id = current_setting('app.seller_id')::INT
BEGIN
SELECT set_config('app.seller_id', '8', true)
SELECT current_setting('app.seller_id')
COMMIT
SELECT current_setting('app.seller_id')
BEGIN
SELECT set_config('app.seller_id', '9', false)
ROLLBACK
SELECT current_setting('app.seller_id')
SELECT set_config('TimeZone', 'Asia/Tokyo', false)
SELECT TIMESTAMPTZ '2024-01-01 00:00Z'::text
SET jit = off
SELECT pg_backend_pid() > 0, state, query LIKE '%this one%' FROM pg_stat_activity WHERE pid = pg_backend_pid()
SELECT pg_advisory_unlock_all()::text
BEGIN
DISCARD ALL
ROLLBACK
DISCARD ALL
SET jit = off
EXECUTE by_id (1, 'a')
SELECT current_setting('app.seller_id')
-- The catalog.
SELECT relname, n_live_tup IS NOT NULL FROM pg_stat_user_tables WHERE relname = 'orders'
SELECT count(*) FROM pg_matviews
SELECT pg_table_size('orders') > 0, pg_total_relation_size('orders') >= pg_relation_size('orders'), pg_database_size(current_database()) > 0
SELECT has_table_privilege('orders', 'select'), has_table_privilege(current_user, 'orders'::regclass, 'INSERT, DELETE'), has_schema_privilege('public', 'usage')
SELECT has_table_privilege('missing', 'select')
SELECT has_table_privilege('orders', 'fly')
SELECT typname, typsend::text, typreceive::text, typinput::text, typoutput::text FROM pg_type WHERE typname IN ('int4', 'numeric', '_text', 'timestamptz', 'jsonb', 'bpchar', 'uuid', 'bytea')
SELECT constraint_name, constraint_type FROM information_schema.table_constraints WHERE table_name = 'orders' AND constraint_type = 'PRIMARY KEY'
