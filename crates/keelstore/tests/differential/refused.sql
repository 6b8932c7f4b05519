-- PostgreSQL answers each of these. After the dashes is what Keelstore's refusal must name.
SELECT id FROM orders FOR UPDATE -- FOR UPDATE
SELECT id FROM orders TABLESAMPLE SYSTEM (10) -- TABLESAMPLE
SELECT id FROM orders ORDER BY qty FETCH FIRST 1 ROW WITH TIES -- WITH TIES
SELECT sum(qty) OVER (ORDER BY id ROWS 1 PRECEDING EXCLUDE CURRENT ROW) FROM orders -- EXCLUDE
SELECT lag(id, qty) OVER () FROM orders -- lag
SELECT rank(3) WITHIN GROUP (ORDER BY qty) FROM orders -- WITHIN GROUP
SELECT * FROM ROWS FROM (generate_series(1, 2)) -- ROWS FROM
SELECT concat(VARIADIC ARRAY[1, 2]) -- VARIADIC
SELECT 'a' COLLATE "C.utf8" -- COLLATE
SELECT B'101' -- bit strings
SELECT '10.0.0.1'::inet -- inet
SELECT TIMETZ '12:00+02' -- TIMETZ
WITH RECURSIVE t (n) AS (SELECT 1 UNION ALL SELECT n FROM t) CYCLE n SET seen USING path SELECT n FROM t -- CYCLE
SELECT xmlelement(name a) -- XML
UPDATE customers SET tags[1] = 'a' WHERE false -- element
