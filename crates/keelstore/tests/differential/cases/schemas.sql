CREATE SCHEMA sales
CREATE SCHEMA sales
CREATE SCHEMA IF NOT EXISTS sales
CREATE SCHEMA "Odd one"
CREATE TABLE sales.orders (id INT PRIMARY KEY, note TEXT)
CREATE TABLE "Odd one"."a.b" (id INT PRIMARY KEY)
CREATE TABLE missing.t (id INT)
INSERT INTO sales.orders VALUES (1, 'one'), (2, 'two')
INSERT INTO "Odd one"."a.b" VALUES (7)
SELECT count(*) FROM orders
SELECT count(*) FROM public.orders
SELECT sales.orders.note, b.id FROM sales.orders, "Odd one"."a.b" b
SELECT count(*) FROM sales.orders JOIN public.orders p USING (id)
SELECT * FROM sales.missing
UPDATE sales.orders SET note = upper(orders.note) WHERE orders.id = 1
SET search_path = sales, public
SHOW search_path
SELECT current_schema(), current_schemas(false), current_schemas(true)
SELECT * FROM orders
SELECT count(*) FROM customers
CREATE VIEW notes AS SELECT note FROM orders
CREATE TABLE made AS SELECT id, id * 1.5 AS half, note::VARCHAR(3) AS short FROM orders
CREATE TABLE empty AS SELECT * FROM made WITH NO DATA
CREATE TABLE made AS SELECT 1 AS a
CREATE TABLE IF NOT EXISTS made AS SELECT 1 AS a
SELECT 'orders'::regclass::text, 'public.orders'::regclass::text, to_regclass('"Odd one"."a.b"')::text
RESET search_path
SELECT * FROM sales.notes
SELECT * FROM notes
SELECT * FROM sales.made
SELECT count(*) FROM sales.empty
SELECT table_schema, table_name, table_type FROM information_schema.tables WHERE table_schema IN ('sales', 'Odd one')
ALTER VIEW sales.notes RENAME TO texts
ALTER TABLE sales.texts RENAME TO words
SELECT * FROM sales.words
CREATE VIEW longest AS SELECT max(note) AS note FROM sales.words
ALTER TABLE sales.made SET SCHEMA "Odd one"
SELECT count(*) FROM "Odd one".made
COMMENT ON TABLE sales.orders IS 'It''s sales'
COMMENT ON COLUMN sales.orders.note IS 'A note'
COMMENT ON VIEW sales.words IS 'Words'
COMMENT ON COLUMN sales.words.note IS 'A word'
COMMENT ON SCHEMA sales IS 'Ours'
COMMENT ON COLUMN sales.orders.missing IS 'x'
SELECT obj_description('sales.orders'::regclass), col_description('sales.orders'::regclass, 2), col_description('sales.orders'::regclass, 1)
SELECT obj_description('sales.words'::regclass, 'pg_class'), col_description('sales.words'::regclass, 1), obj_description('sales'::regnamespace, 'pg_namespace')
COMMENT ON TABLE sales.orders IS NULL
SELECT objsubid, description FROM pg_description WHERE objoid = 'sales.orders'::regclass
DROP SCHEMA sales
BEGIN
DROP TABLE sales.orders CASCADE
SELECT to_regclass('sales.words') IS NULL, to_regclass('longest') IS NULL
CREATE SCHEMA brief
CREATE TABLE brief.t AS SELECT 1 AS a
SELECT * FROM brief.t
ROLLBACK
SELECT * FROM longest
SELECT * FROM brief.t
-- A temporary table hides another of its name.
CREATE TEMPORARY TABLE orders (id INT, n INT)
INSERT INTO orders VALUES (1, 2)
CREATE TEMP TABLE doubled AS SELECT n * 2 AS n FROM orders
SELECT * FROM orders, pg_temp.doubled
SELECT count(*) FROM public.orders
SELECT relname, relpersistence FROM pg_class WHERE relnamespace = pg_my_temp_schema()
DROP TABLE orders
SELECT count(*) FROM orders
DISCARD TEMP
SELECT * FROM doubled
DROP SCHEMA sales, "Odd one" CASCADE
DROP SCHEMA IF EXISTS sales
SELECT * FROM longest
SELECT parse_ident('"A b".C'), parse_ident('a.b()', false)
SELECT parse_ident('a..b')
