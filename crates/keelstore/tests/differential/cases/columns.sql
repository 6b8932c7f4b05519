CREATE TYPE mood AS ENUM ('sad', 'fine', 'happy')
CREATE TYPE mood AS ENUM ('x')
CREATE TABLE kinds (id INT PRIMARY KEY, v VARCHAR(3), c CHAR(4), n NUMERIC, ts TIMESTAMP(0), tz TIMESTAMPTZ(3), t TIME, i INTERVAL, j JSONB, m mood DEFAULT 'fine', ms mood[], vs VARCHAR(2)[] DEFAULT '{a,b}')
INSERT INTO kinds VALUES (1, 'ab', 'x', 1.500, '2024-01-01 10:00:00.5', '2024-01-01 10:00:00.12345Z', '10:30', '1 day 2 hours', '{"b": 1, "a": [1.0], "b": 2}', 'happy', '{sad,happy}', '{x}')
INSERT INTO kinds (id, v, c, n, t, i, m) VALUES (2, 'abc  ', 'wxyz', 1e40, '09:05:01.25', '-3 months', 'sad'), (3, 'é', '', 0.000000000000000000000000000000000000000001, '24:00', '26 hours', DEFAULT)
INSERT INTO kinds (id, n, i) VALUES (4, 'NaN', 'P1Y2M'), (5, 10 / 4.0, now() - now()), (6, 9, '00:00:01.5')
INSERT INTO kinds (id, v) VALUES (9, 'abcd')
INSERT INTO kinds (id, c) VALUES (9, 'abcde')
INSERT INTO kinds (id, vs) VALUES (9, '{abc}')
INSERT INTO kinds (id, m) VALUES (9, 'angry')
INSERT INTO kinds (id, n) VALUES (9, 'one')
INSERT INTO kinds (id, t) VALUES (9, '25:00')
INSERT INTO kinds (id, i) VALUES (9, 'soon')
SELECT c = v, v <= c, c > v, c = t, v IN ('a'::CHAR(3), 'b'::CHAR(3)), v IN ('a'::CHAR(3)), c IN ('a '::TEXT, 'b'::TEXT), c IN ('a '::TEXT), c IN ('a '::VARCHAR) FROM (SELECT 'a'::CHAR(3) AS c, s::VARCHAR(3) AS v, s AS t FROM (VALUES ('a '), ('a'), ('b')) x (s)) y
CREATE INDEX ON kinds (t)
SELECT id FROM kinds WHERE t = '10:30'
SELECT * FROM kinds
SELECT id FROM kinds ORDER BY n, id
SELECT id FROM kinds ORDER BY i, id
SELECT id FROM kinds ORDER BY t DESC, id
SELECT id, m::text FROM kinds ORDER BY kinds.m, id
SELECT id FROM kinds WHERE n = 1.5 OR n > 100
SELECT id FROM kinds WHERE i = '26 hours' AND t > '10:00'
SELECT id FROM kinds WHERE m > 'fine' OR m IN ('sad') OR 'sad' = ANY (ms)
SELECT id FROM kinds WHERE m = 'angry'
SELECT id, length(c), c || '|', c = 'x', c::text, c LIKE 'x' FROM kinds
SELECT id FROM kinds WHERE c = 'x'
SELECT id, md5(c), c = 'x '::text, 'x'::text = c FROM kinds
SELECT min(m)::text, max(m)::text, min(n), max(n), sum(i), min(t), max(i), count(DISTINCT i), max(c) FROM kinds
SELECT sum(n), avg(n) FROM kinds WHERE id IN (1, 5, 6)
SELECT m::text, count(*) FROM kinds GROUP BY m
SELECT i = '26 hours', count(*) FROM kinds GROUP BY i
SELECT j -> 'a', j ->> 'b', j @> '{"b": 2}', pg_typeof(j)::text, pg_typeof(m)::text, pg_typeof(v)::text, pg_typeof(n)::text FROM kinds WHERE id = 1
SELECT enum_range(NULL::mood)::text, enum_first(NULL::mood)::text, 'sad'::mood < 'happy'
UPDATE kinds SET n = n * 2, i = i + '1 minute', t = t + INTERVAL '1 hour', c = 'y', m = 'sad' WHERE id IN (1, 6)
UPDATE kinds SET v = v || 'long'
SELECT * FROM kinds
ALTER TYPE mood ADD VALUE 'glad' BEFORE 'happy'
UPDATE kinds SET m = 'glad' WHERE id = 2
SELECT id FROM kinds WHERE m > 'fine'
SELECT enumlabel FROM pg_enum WHERE enumtypid = 'mood'::regtype ORDER BY enumsortorder
SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = 'kinds'::regclass AND attnum > 0
SELECT column_name, data_type, udt_name, character_maximum_length, numeric_precision, datetime_precision FROM information_schema.columns WHERE table_name = 'kinds'
DROP TYPE mood
-- Changes of type.
ALTER TABLE kinds ALTER COLUMN v TYPE VARCHAR(10)
ALTER TABLE kinds ALTER v TYPE VARCHAR(1)
ALTER TABLE kinds ALTER v TYPE INT
ALTER TABLE kinds ALTER v TYPE INT USING v::INT
ALTER TABLE kinds ALTER v TYPE INT USING length(v) + id
ALTER TABLE kinds ALTER v TYPE BIGINT, ALTER id TYPE BIGINT, ALTER c TYPE TEXT, ALTER ts TYPE DATE
ALTER TABLE kinds ALTER m DROP DEFAULT, ALTER m TYPE TEXT, ALTER v SET DEFAULT 40 + 2
INSERT INTO kinds (id) VALUES (5000000000)
SELECT id, v, c, ts, m FROM kinds
SELECT v FROM kinds WHERE id = 2
ALTER TABLE kinds ALTER id TYPE TEXT USING 'k' || id
ALTER TABLE kinds ALTER id TYPE TEXT USING 'same'
SELECT id, v FROM kinds WHERE id IN ('k1', 'k5000000000')
ALTER TABLE kinds ALTER v SET NOT NULL
BEGIN
ALTER TABLE kinds ALTER v TYPE TEXT USING 'v' || v
INSERT INTO kinds (id, v) VALUES ('new', 'text')
SELECT id, v FROM kinds
ROLLBACK
SELECT id, v FROM kinds
DROP TABLE kinds
DROP TYPE mood
-- Serial and identity columns, and other defaults that are computed.
CREATE TABLE counted (id SERIAL PRIMARY KEY, n BIGINT GENERATED ALWAYS AS IDENTITY (START WITH 10 INCREMENT BY 5), u UUID DEFAULT gen_random_uuid(), note TEXT)
INSERT INTO counted (note) VALUES ('a'), ('b') RETURNING id, n, note, u IS NOT NULL
INSERT INTO counted DEFAULT VALUES RETURNING id, n
INSERT INTO counted (id, note) VALUES (DEFAULT, 'c') RETURNING id
INSERT INTO counted (n) VALUES (1)
INSERT INTO counted (n) OVERRIDING SYSTEM VALUE VALUES (1) RETURNING id, n
SELECT currval('counted_id_seq'), pg_get_serial_sequence('counted', 'id'), pg_get_serial_sequence('counted', 'note')
SELECT nextval('counted_id_seq'), lastval()
SELECT setval('counted_id_seq', 100)
INSERT INTO counted (note) SELECT 'g' || g FROM generate_series(1, 3) g RETURNING id
SELECT last_value, is_called FROM counted_id_seq
SELECT count(DISTINCT u) FROM counted
SELECT column_name, column_default, is_identity, is_nullable FROM information_schema.columns WHERE table_name = 'counted'
BEGIN READ ONLY
SELECT nextval('counted_id_seq')
ROLLBACK
TRUNCATE counted RESTART IDENTITY
INSERT INTO counted (note) VALUES ('again') RETURNING id, n
DROP TABLE counted
BEGIN
CREATE TABLE counted (id INT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY, note TEXT)
INSERT INTO counted (note) VALUES ('a') RETURNING id
SELECT nextval(pg_get_serial_sequence('counted', 'id'))
COMMIT
INSERT INTO counted (note) VALUES ('b') RETURNING id
DROP TABLE counted
-- As pg_dump declares a table.
CREATE TABLE public.dumped (id integer NOT NULL, name character varying(20) DEFAULT 'x'::character varying NOT NULL, at timestamp(3) with time zone DEFAULT now(), other bigint NOT NULL) WITH (fillfactor='70', autovacuum_enabled='false')
CREATE SEQUENCE public.dumped_id_seq AS integer START WITH 1 INCREMENT BY 1 NO MINVALUE NO MAXVALUE CACHE 1
ALTER SEQUENCE public.dumped_id_seq OWNED BY public.dumped.id
ALTER TABLE public.dumped ALTER COLUMN other ADD GENERATED ALWAYS AS IDENTITY (SEQUENCE NAME public.dumped_other_seq START WITH 3 INCREMENT BY 1 NO MINVALUE NO MAXVALUE CACHE 1)
ALTER TABLE ONLY public.dumped ALTER COLUMN id SET DEFAULT nextval('public.dumped_id_seq'::regclass)
INSERT INTO dumped (name) VALUES ('before')
ALTER TABLE ONLY public.dumped ADD CONSTRAINT dumped_pkey PRIMARY KEY (id)
INSERT INTO dumped DEFAULT VALUES
SELECT id, name, other FROM dumped
SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 'dumped'::regclass
DROP TABLE dumped
