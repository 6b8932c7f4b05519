SELECT sum(round(discount, 2) * qty) FROM orders
SELECT sum(round(amount * 0.19, 2) + amount) FROM orders
SELECT count(*) / sum(count(*)) OVER () FROM orders GROUP BY status
SELECT sum(id) / count(*) FROM orders
SELECT 1 / 30000.0, round(2 / 3.0, 4)
SELECT avg(x) FROM (VALUES (0.01), (0.01), (0.00)) v (x)
SELECT ceil(extract(month FROM DATE '2024-01-15') / 3)
SELECT floor(7) / 2
SELECT round(2.5::float8)
SELECT -2 ^ 2
SELECT percentile_cont(0.95) WITHIN GROUP (ORDER BY x) FROM (VALUES (0), (1), (2), (1000000)) v (x)
SELECT lag(1, 1, 0.5) OVER ()
WITH RECURSIVE t (n, x) AS (SELECT 1, 100.0 UNION ALL SELECT n + 1, x * 1.055 FROM t WHERE n < 3) SELECT max(x) FROM t
SELECT sum(v) OVER (ORDER BY x ROWS CURRENT ROW) FROM (VALUES (1, 1e20::float8), (2, 1)) t (x, v)
SELECT var_pop('nan'::float8)
SELECT 1.234 ^ 5678
SELECT 2147483647 + 1
SELECT 2147483647 + 1::bigint, -2147483648, 9223372036854775808, 1e3, 1.5e-3, .5, 5.
SELECT 1 / 0
SELECT 1.0 / 0
SELECT 1::float8 / 0
SELECT 7 / 2, -7 / 2, -7 % 3, mod(7.5, 2), sign(-2.5), ceiling(-1.5), div(9, 4), 7.0 / 2, 2 ^ 10, 2.0 ^ 0.5, |/ 16, @ -3
SELECT 1 / 3.0 * 3, 100000000000000000000000000000000000000 / 7.0, 12345678901234567890.123456789 * 98765432109876543210.987654321
SELECT id, amount / qty, amount * discount, amount * weight, round(amount / 7, 3), round(amount, -1), trunc(amount, 1) FROM orders WHERE qty > 0
SELECT avg(qty), avg(amount), avg(weight), avg(id), sum(qty), sum(id), sum(amount), sum(weight), sum(DISTINCT qty), avg(DISTINCT amount) FROM orders
SELECT variance(qty), stddev(amount), var_pop(weight), corr(qty, weight), regr_slope(amount, qty), regr_count(qty, weight) FROM orders
SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY amount), percentile_cont(ARRAY[0.25, 0.5]) WITHIN GROUP (ORDER BY qty DESC), mode() WITHIN GROUP (ORDER BY status) FROM orders
SELECT status, sum(CASE WHEN qty > 2 THEN amount ELSE 0 END), avg(coalesce(discount, 0)), sum(coalesce(amount, 1.5)), max(coalesce(discount, -1)) FROM orders GROUP BY 1
SELECT width_bucket(amount, 0, 1000, 4), width_bucket(weight, 0, 10, 5) FROM orders
SELECT 2.5::int, 3.5::int, 2.5::float8::int, (-2.5)::int, '12'::int, 1.005::numeric(4,2), 'NaN'::numeric, 1e20::float8::numeric, 0.1::real::float8
SELECT 100::numeric(3,1)
SELECT '1.5'::int
SELECT 70000::smallint
SELECT id FROM orders WHERE qty = 2.0 OR qty IN (6.5, 7, 99999999999) OR amount > 9999.985 OR weight = 0.1
SELECT id FROM orders WHERE amount = '19.990' OR amount = '5.051'
SELECT 0.1::real = 0.1, 0.1::real IN (0.1, 0.2), 'NaN'::float8 = 'NaN', 'NaN'::float8 > 1e308, -0.0::float8 = 0, 0::float8 IN ('-0'::float8, 1, 2, 3)
SELECT count(DISTINCT x), max(x), min(x) FROM (VALUES ('NaN'::float8), (0), ('-0'), ('-Infinity'), ('NaN')) v (x)
SELECT count(*) FROM (VALUES (0::float8), ('-0')) v (x) GROUP BY x
SELECT count(*) FROM (VALUES (0::float8), ('-0')) a (x) JOIN (VALUES (0::float8)) b (x) USING (x)
SELECT x, rank() OVER (ORDER BY x), count(*) OVER (PARTITION BY x), x = 0, x < 0, x IN (0, 1, 2, 3) FROM (VALUES (0::float8), ('-0')) v (x)
SELECT count(*) FROM (VALUES (1.0), (1.00), (1)) v (x) GROUP BY x
SELECT greatest(1, 2.50, NULL), least(1.0, 2), nullif(1, 1.0), coalesce(NULL, 1, 2.5), CASE WHEN true THEN 1 ELSE 2.50 END
SELECT sqrt(2.0), exp(1.0), ln(10.0), log(2, 8), power(2, -2), cbrt(27), 5 & 3, 5 | 3, 5 # 3, ~5, 1 << 4
SELECT to_char(1234567.891, '9,999,999.99'), to_char(-5, 'S000'), to_char(0.5, 'FM0.00'), to_number('$1,234.50', 'L9,999.99')
SELECT pg_typeof(1), pg_typeof(1.0), pg_typeof(1 / 2.0), pg_typeof(sum(id)), pg_typeof(avg(qty)), pg_typeof('a'::text) FROM orders
SELECT round(5, 1), trunc(7, 1), log(2, 8), qty::numeric IN (0.25, 2.0), qty::numeric(9,3) FROM orders
SELECT customer_id, stddev(weight), var_pop(weight), stddev_pop(weight), variance(weight) FILTER (WHERE qty > 1) FROM orders GROUP BY 1
SELECT var_pop(x), stddev(x), var_samp(x) FILTER (WHERE x > 1) FROM (VALUES ('Infinity'::float8), (1)) v (x)
SELECT var_pop(x) = 2.5, var_samp(x)::text FROM unnest('{100000003,100000004,100000006,100000007}'::float8[]) x
SELECT g, var_pop(x), stddev(x), variance(x) FILTER (WHERE x > 1) FROM (VALUES (1, 1.5::float8), (1, 4), (1, NULL), (2, 'NaN'), (3, 'Infinity'), (3, 1), (4, NULL), (5, 2)) t (g, x) GROUP BY g
SELECT variance(x) FROM unnest('{1e200,-1e200}'::float8[]) x
SELECT x, width_bucket(x, ARRAY[1, 3, 3, 7]), width_bucket(x::text, ARRAY['2', '5']), width_bucket(x, '{}'::int[]) FROM generate_series(0, 8) x
SELECT width_bucket(1, ARRAY[1, NULL])
SELECT a / b, a + b FROM unnest('{0,0.00,1,-2,0.0003,9999.9,10000,1e19,-99999999999999999999999999999999999999,170141183460469231731687303715884105727,1e-38}'::numeric[]) a, unnest('{1,-3,0.07,2,1e20,1e-20,170141183460469231731687303715884105727}'::numeric[]) b
SELECT to_char(v::float4, 'MI9999999999.99'), to_char(v::float8, 'MI9999999999.99'), to_char(v::numeric, '9999999999.99'), to_char(v::numeric, '99.99') FROM unnest('{Infinity,-Infinity,NaN}'::text[]) v
