SELECT id FROM orders WHERE id = ANY (SELECT id FROM orders WHERE qty = 10)
SELECT id FROM orders WHERE id >= ALL (SELECT id FROM orders)
SELECT * FROM (VALUES (1)) o (k) LEFT JOIN (VALUES (2)) c (k) USING (k)
SELECT id FROM orders WHERE amount::int = 20
SELECT id FROM orders WHERE amount::numeric(12,1) = 20.0
SELECT id FROM customers WHERE id = 0 OR id NOT IN (SELECT customer_id FROM events)
SELECT id FROM customers WHERE 50 NOT IN (SELECT qty FROM orders)
SELECT id FROM customers c WHERE id NOT IN (SELECT customer_id FROM orders o WHERE o.qty > c.id)
SELECT id FROM customers WHERE (id IN (SELECT customer_id FROM events)) IS NULL
SELECT id FROM customers c WHERE 0 IN (SELECT count(*) FROM orders o WHERE o.customer_id = c.id)
SELECT id FROM customers c WHERE EXISTS (SELECT count(*) FROM orders o WHERE o.customer_id = c.id)
SELECT id FROM customers c WHERE EXISTS (SELECT 1 FROM orders o WHERE o.customer_id = c.id OFFSET 2)
SELECT id FROM orders WHERE qty NOT IN (1) OR qty NOT IN (2)
SELECT id FROM orders WHERE qty NOT IN (1, 2, 3, 4, NULL) AND qty IN (5, 6, 7, 1)
SELECT count(o.*) FROM customers c LEFT JOIN orders o ON o.customer_id = c.id WHERE c.id = 7
SELECT count(DISTINCT o.*) FROM orders o
SELECT DISTINCT ON (1) status FROM orders
VALUES (1), (1), (1) EXCEPT ALL VALUES (1)
VALUES (1), (1), (1) INTERSECT ALL VALUES (1)
SELECT * FROM (SELECT id FROM orders ORDER BY id DESC) s LIMIT 1
SELECT array_agg(id) FROM (SELECT id FROM customers ORDER BY id) s
SELECT count(*) FROM (SELECT generate_series(1, 10)) s
WITH r AS (SELECT random() AS x) SELECT a.x = b.x FROM r a, r b
SELECT * FROM (VALUES (1, 'a')) a (x, k) JOIN (VALUES ('a', 2)) b (k, y) USING (k)
SELECT id::text FROM orders ORDER BY id
SELECT max(x) FROM (SELECT 10 AS x UNION ALL SELECT '9') s
SELECT n FROM customers c, LATERAL (SELECT sum(qty) OVER () AS n FROM orders WHERE customer_id = c.id) s WHERE c.id = 4
SELECT upper(status) AS status, id FROM orders ORDER BY status = 'paid', id
-- Joins
SELECT * FROM orders LEFT JOIN customers USING (id)
SELECT id, name, qty FROM customers RIGHT JOIN orders USING (id)
SELECT id, kind, name FROM customers FULL JOIN events USING (id) FULL JOIN orders USING (id)
SELECT * FROM (SELECT id, qty FROM orders) a NATURAL JOIN (SELECT id, name FROM customers) b
SELECT j.* FROM (customers c JOIN (SELECT customer_id AS id, qty FROM orders) o USING (id)) j (key)
SELECT c.id, o.id FROM customers c LEFT JOIN orders o ON o.customer_id = c.id AND o.qty = (SELECT max(qty) FROM orders WHERE customer_id = c.id AND id <= o.id)
SELECT c.id, o.id FROM orders o RIGHT JOIN customers c ON EXISTS (SELECT 1 FROM events e WHERE e.id = o.id AND e.customer_id = c.id)
SELECT c.id, o.id FROM customers c LEFT JOIN LATERAL (SELECT id FROM orders WHERE customer_id = c.id ORDER BY placed_at DESC LIMIT 2) o ON true
SELECT c.id, t, n FROM customers c, unnest(c.tags) WITH ORDINALITY u (t, n)
SELECT c.id, t FROM customers c LEFT JOIN unnest(c.tags) t ON t LIKE 'b%'
SELECT c.id, o FROM customers c LEFT JOIN (SELECT customer_id, note FROM orders WHERE id = 2) o ON o.customer_id = c.id
SELECT a.id, b.id FROM orders a JOIN orders b ON a.amount = b.weight * 40 OR a.id = b.id AND a.qty = 7
SELECT a.id, b.id FROM customers a JOIN customers b ON a.country IS NOT DISTINCT FROM b.country AND a.id <= b.id
SELECT id FROM orders, customers
SELECT * FROM orders, orders
SELECT orders.id FROM orders o
SELECT * FROM orders JOIN customers USING (qty)
SELECT * FROM customers c, (SELECT c.id) s
SELECT public.orders.id FROM public.orders WHERE public.orders.qty = 7
-- Subqueries
SELECT id, (SELECT count(*) FROM orders WHERE customer_id = c.id), (SELECT avg(amount) FROM orders WHERE customer_id = c.id) FROM customers c
SELECT id, (SELECT note FROM orders WHERE customer_id = c.id ORDER BY id LIMIT 1 OFFSET 1) FROM customers c
SELECT id, (SELECT qty FROM orders WHERE customer_id = c.id) FROM customers c
SELECT id, CASE WHEN id = 4 THEN (SELECT qty FROM orders WHERE customer_id = c.id) END FROM customers c
SELECT id, CASE WHEN id <> 3 THEN (SELECT sum(10 / (c.id - 3) + qty) FROM orders) END FROM customers c
SELECT (SELECT id FROM orders)
SELECT CASE WHEN false THEN (SELECT id FROM orders) END
SELECT (SELECT id, qty FROM orders LIMIT 1)
SELECT id, ARRAY(SELECT id FROM orders WHERE customer_id = c.id ORDER BY id DESC) FROM customers c
SELECT customer_id, (SELECT name FROM customers WHERE id = customer_id), (SELECT max(o.qty)) FROM orders o GROUP BY 1
SELECT status, (SELECT o.qty) FROM orders o GROUP BY 1
SELECT id FROM orders WHERE (customer_id, qty) IN (SELECT customer_id, max(qty) FROM orders GROUP BY 1)
SELECT id FROM orders WHERE (customer_id, qty) NOT IN (SELECT customer_id, ms FROM events)
SELECT id FROM orders WHERE (customer_id, qty) = (SELECT 1, 3)
SELECT id FROM orders WHERE id IN (VALUES (1), (2)) OR id = ((SELECT 5) UNION (SELECT 5))
SELECT id FROM customers c WHERE EXISTS (SELECT 1 FROM orders o WHERE o.customer_id = c.id AND EXISTS (SELECT 1 FROM events e WHERE e.id = o.id AND e.customer_id = c.id))
SELECT id FROM orders ORDER BY id LIMIT (SELECT count(*) FROM customers) OFFSET (SELECT 1)
SELECT id, (SELECT id FROM orders ORDER BY id LIMIT 1 OFFSET c.id) FROM customers c
SELECT count(DISTINCT (SELECT random() + c.id * 0)) FROM customers c
SELECT count(DISTINCT (SELECT random())) FROM customers
-- Groups
SELECT c.id, c.name, c.profile, count(o.id) FROM customers c LEFT JOIN orders o ON o.customer_id = c.id GROUP BY c.id
SELECT name, count(*) FROM customers GROUP BY country
SELECT status, count(*) FROM orders GROUP BY 1 ORDER BY count DESC, 1
SELECT qty % 2 AS odd, sum(amount) FROM orders GROUP BY odd HAVING sum(amount) > 100 ORDER BY odd
SELECT qty + 1, count(*) FROM orders GROUP BY qty + 1 ORDER BY qty + 1
SELECT 1 FROM orders HAVING true
SELECT count(*) FROM orders WHERE false GROUP BY ()
SELECT status, customer_id, grouping(status, customer_id), grouping(customer_id), sum(qty) FROM orders GROUP BY ROLLUP (status, customer_id)
SELECT status, count(*) FROM orders WHERE id < 0 GROUP BY GROUPING SETS ((status), (), ())
SELECT status, items, count(*) FROM orders GROUP BY GROUPING SETS (ROLLUP (status), (items), (status))
SELECT sum(sum(qty)) FROM orders
SELECT id FROM orders WHERE sum(qty) > 1
SELECT sum(qty) FROM orders GROUP BY 1
SELECT id FROM orders ORDER BY 3
SELECT string_agg(name, ', ' ORDER BY id DESC), array_agg(DISTINCT country ORDER BY country NULLS FIRST), count(*) FILTER (WHERE vip), every(vip), bool_or(vip) FROM customers
SELECT customer_id, count(DISTINCT status) FROM orders GROUP BY 1
SELECT min(items), max(shipped_at - placed_at), min(weight), max(note), sum(shipped_at - placed_at), avg(shipped_at - placed_at) FROM orders
SELECT DISTINCT ON (customer_id) customer_id, id FROM orders ORDER BY customer_id, amount DESC, id
SELECT DISTINCT ON (customer_id) id FROM orders ORDER BY id
SELECT DISTINCT status FROM orders ORDER BY qty
SELECT unnest(tags) AS tag, count(*) FROM customers GROUP BY 1
-- Windows
SELECT id, sum(qty) OVER w, rank() OVER (w ORDER BY qty), row_number() OVER (w ORDER BY id) FROM orders WINDOW w AS (PARTITION BY customer_id)
SELECT id, avg(amount) OVER (ORDER BY id ROWS 2 PRECEDING), ntile(3) OVER (ORDER BY id), percent_rank() OVER (ORDER BY qty), cume_dist() OVER (ORDER BY qty) FROM orders
SELECT id, count(*) OVER (ORDER BY placed_at RANGE INTERVAL '30 days' PRECEDING), sum(qty) OVER (ORDER BY amount RANGE BETWEEN 50.5 PRECEDING AND 10 FOLLOWING) FROM orders
SELECT id, count(*) OVER (ORDER BY due DESC RANGE BETWEEN '1 month' PRECEDING AND CURRENT ROW), nth_value(id, 2) OVER (ORDER BY id) FROM orders
SELECT id, lag(qty, 2, -1) OVER (ORDER BY id), lead(note) OVER (ORDER BY id), string_agg(status, '') OVER (ORDER BY id ROWS 1 PRECEDING) FROM orders
SELECT id, min(qty) OVER w, max(note) OVER w, array_agg(qty) OVER w FROM orders WINDOW w AS (ORDER BY id ROWS BETWEEN 1 FOLLOWING AND 1 FOLLOWING)
SELECT id, row_number() OVER () FROM (SELECT id FROM orders ORDER BY amount, id) s
SELECT id FROM orders WHERE row_number() OVER () = 1
SELECT row_number() FROM orders
SELECT sum(qty) OVER (ROWS -1 PRECEDING) FROM orders
SELECT sum(qty) OVER missing FROM orders
-- Sets and WITH
SELECT 1 UNION SELECT 2.5 UNION ALL SELECT NULL ORDER BY 1
SELECT 1 UNION SELECT 'a'
SELECT 1 UNION SELECT true
SELECT 1, 2 UNION SELECT 1
SELECT qty FROM orders EXCEPT ALL SELECT id FROM customers INTERSECT SELECT customer_id FROM events ORDER BY 1
(SELECT id FROM orders ORDER BY id DESC LIMIT 2) UNION ALL (SELECT id FROM customers ORDER BY id LIMIT 1) ORDER BY id
SELECT array_agg(x) FROM (SELECT 3 AS x UNION ALL SELECT 1 UNION ALL SELECT 2) s
WITH RECURSIVE up AS (SELECT id, referrer, 0 AS depth, ARRAY[id] AS path FROM customers WHERE id = 7 UNION ALL SELECT c.id, c.referrer, depth + 1, path || c.id FROM customers c JOIN up ON c.id = up.referrer) SELECT * FROM up
WITH RECURSIVE t (n) AS (SELECT 1 UNION SELECT n % 5 + 1 FROM t) SELECT sum(n) FROM t
WITH RECURSIVE t (n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM t) SELECT n FROM t LIMIT 3
WITH RECURSIVE t (n) AS (SELECT n FROM t UNION ALL SELECT 1) SELECT * FROM t
WITH RECURSIVE t (n) AS (SELECT 1 UNION ALL SELECT (SELECT n FROM t)) SELECT * FROM t
WITH a AS (SELECT 1 AS x), b (y) AS MATERIALIZED (SELECT x + 1 FROM a) SELECT * FROM a, b, a c
WITH orders AS (SELECT id FROM orders WHERE id = 1) TABLE orders
SELECT id, (WITH own AS (SELECT qty FROM orders WHERE customer_id = c.id) SELECT count(*) FROM own a, own b WHERE a.qty < b.qty) FROM customers c
SELECT generate_series(1, 3), generate_series(1, 2), unnest(ARRAY['a'])
SELECT generate_series(1, generate_series(1, 3))
SELECT id, unnest(items) FROM orders ORDER BY id DESC LIMIT 4
SELECT CASE WHEN true THEN generate_series(1, 2) END
SELECT g, x.* FROM generate_series(5, 1, -2) g, unnest(ARRAY[1, 2], ARRAY['a']) x
SELECT * FROM generate_series(1, 3, 0)
SELECT id FROM orders ORDER BY id LIMIT -1
SELECT id FROM orders ORDER BY qty USING >, id LIMIT ALL OFFSET 14
SELECT id FROM orders ORDER BY id FETCH FIRST 2 ROWS ONLY
SELECT FROM customers
SELECT missing FROM orders
SELECT missing(1)
SELECT 1 FROM missing
SELECT 1::missing
SELECT 1 +
SELECT id FROM orders WHERE qty
SELECT id FROM orders WHERE status = 1
SELECT id FROM orders WHERE qty IS DISTINCT FROM 1 AND note ISNULL
SELECT id FROM orders WHERE qty BETWEEN SYMMETRIC 5 AND 2
SELECT id FROM orders WHERE qty <> 0 AND 10 / qty > 2
SELECT * FROM (SELECT count(*) FROM orders GROUP BY ROLLUP ((qty)::bigint)) s WHERE length('ab') > (SELECT 2)
SELECT count(*) < 16 FROM (SELECT status FROM orders, generate_series(1, 500) GROUP BY 1) s WHERE random() < 2
SELECT DISTINCT ON (customer_id) id, unnest(items) FROM orders ORDER BY customer_id, id
SELECT c.id, o.id, e.id FROM customers c JOIN orders o LEFT JOIN events e ON e.id = o.id + 9 ON o.customer_id = c.id
WITH RECURSIVE a AS (SELECT * FROM orders), orders AS (SELECT 1) SELECT * FROM a
SELECT rank() OVER (ORDER BY TIMESTAMP '2024-03-10 02:30' >= o.due) FROM orders o RIGHT JOIN (VALUES (3), (7)) v (n) ON o.qty = v.n RIGHT JOIN events e ON e.ts = o.placed_at
SELECT a.id FROM customers a FULL JOIN customers b ON a.name = b.name WHERE length(a.name) > 3
SELECT first_value(id) OVER (ORDER BY array_position(nullif('{1,2}', items), coalesce(qty, 5)), id) FROM orders WHERE array_position(nullif('{1,2}', items), coalesce(qty, 5)) = qty
SELECT * FROM WHERE
SELECT 2 AS k, amount FROM orders UNION ALL SELECT 1, id - 100 FROM events ORDER BY k DESC, amount LIMIT 1
SELECT 1 AS k, amount / 3 FROM orders UNION ALL SELECT 2, id + 9999 FROM events ORDER BY k DESC, 2 LIMIT 2
SELECT count(*) FILTER (WHERE n > 1) FROM (SELECT count(*) AS n FROM orders) s
SELECT customer_id, sum(100 / (qty - 10)) FILTER (WHERE qty <> 10), max(100 / (qty - 10)) FILTER (WHERE qty > 10) FROM orders GROUP BY 1
SELECT id, sum(100 / (qty - 10)) FILTER (WHERE qty <> 10) OVER (ORDER BY id) FROM orders
SELECT a.id, b.id, c.id FROM customers a CROSS JOIN customers b JOIN orders c ON c.qty = a.id + b.id WHERE c.customer_id = a.id
SELECT a.id, b.id, c.id FROM customers a JOIN customers b ON a.country IS NOT DISTINCT FROM b.country JOIN customers c ON c.referrer = b.referrer
SELECT count(*) OVER (PARTITION BY customer_id ORDER BY id ROWS BETWEEN 2 PRECEDING AND 1 PRECEDING) AS n, min(1) OVER () FROM orders ORDER BY n
SELECT count(*) OVER (ORDER BY id ROWS 2 PRECEDING) AS n, max(id) OVER (ORDER BY id DESC ROWS 1 PRECEDING) AS m FROM orders ORDER BY m, n
SELECT a.id, b.id FROM orders a RIGHT JOIN orders b ON a.id = b.id + 9 WHERE b.qty <= nullif(a.qty - b.qty, 1 / b.id) + 1
SELECT id, rank() OVER (PARTITION BY qty), rank() OVER (ORDER BY qty DESC) FROM orders
SELECT id, sum(id) OVER (PARTITION BY qty ORDER BY status), sum(id) OVER (ORDER BY qty, status) FROM orders
SELECT a.id, b.id FROM orders a JOIN orders b ON a.amount = b.qty AND a.discount = b.qty
SELECT last_value(b.items) OVER (ORDER BY CASE WHEN b.qty > 2 THEN '' ELSE a.status END DESC NULLS LAST, a.id, b.id ROWS 1 PRECEDING) AS c FROM orders a FULL JOIN orders b ON a.placed_at = b.shipped_at WHERE a.items <= '{3,1,2}' ORDER BY c
SELECT s.flag FROM orders o LEFT JOIN (SELECT 1 AS flag, id FROM customers WHERE vip) s ON s.id = o.customer_id ORDER BY flag
SELECT s.flag FROM (SELECT 1 AS flag FROM customers WHERE vip) s FULL JOIN orders o ON s.flag = o.qty ORDER BY flag DESC
SELECT s.flag FROM (SELECT 'yes' AS flag FROM customers WHERE vip) s RIGHT JOIN orders o ON length(s.flag) < o.qty ORDER BY flag
SELECT s.flag, count(*) FROM orders o LEFT JOIN (SELECT 1 AS flag, id FROM customers WHERE vip) s ON s.id = o.customer_id GROUP BY 1
SELECT o.id, count(*) OVER (PARTITION BY s.flag) FROM orders o LEFT JOIN (SELECT true AS flag, id FROM customers WHERE vip) s ON s.id = o.customer_id
SELECT s.top FROM orders o LEFT JOIN (SELECT max(id) AS top FROM customers) s ON s.top > o.qty * 3 ORDER BY top
SELECT s.tags, count(*) FROM orders o LEFT JOIN (SELECT ARRAY['a'] AS tags, id FROM customers WHERE vip) s ON s.id = o.customer_id GROUP BY 1 ORDER BY 1
WITH g AS MATERIALIZED (SELECT c FROM (SELECT 2 AS c FROM orders) s GROUP BY CUBE (c)) SELECT c FROM g ORDER BY c DESC
WITH g AS MATERIALIZED (SELECT c FROM (SELECT 2 AS c FROM orders) s GROUP BY CUBE (c)) SELECT c FROM g ORDER BY c
SELECT id, count(*) FROM (SELECT id FROM orders ORDER BY id NULLS FIRST LIMIT 5) s GROUP BY ROLLUP (id) ORDER BY id NULLS FIRST
WITH g AS MATERIALIZED (SELECT a.id AS x, b.id AS y FROM customers a JOIN customers b ON a.id = b.id GROUP BY ROLLUP (a.id, b.id)) SELECT * FROM g ORDER BY y, x
