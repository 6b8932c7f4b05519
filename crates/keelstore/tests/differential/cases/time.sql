SELECT TIMESTAMPTZ '2024-03-10 02:00+00' AT TIME ZONE 'America/New_York'
SELECT id FROM orders WHERE date_trunc('day', placed_at AT TIME ZONE 'America/New_York') = '2024-03-10'
SELECT extract(hour FROM TIMESTAMPTZ '2024-03-10 12:00+00' AT TIME ZONE '+02:00')
SELECT TIMESTAMP '2024-03-10 12:00+05'
SELECT extract(minute FROM TIMESTAMP '2024-01-01 02:30' - TIMESTAMP '2024-01-01')
SELECT extract(epoch FROM shipped_at - placed_at) FROM orders WHERE id = 12
SELECT extract(second FROM TIMESTAMP '2024-01-01 00:00:09.25')
SELECT extract(day FROM coalesce(shipped_at - placed_at, INTERVAL '0')) FROM orders WHERE id = 1
SELECT extract(epoch FROM INTERVAL '1 year')
SELECT -INTERVAL '1 day 2 hours'
SELECT greatest(INTERVAL '1 day', INTERVAL '36 hours')
SELECT to_char(DATE '2024-03-10', 'YYYY' || '-MM')
SELECT '2024-02-29 23:59:59.9+00'::timestamptz::timestamptz(0)
SELECT date_trunc('month', DATE '2024-03-10')
SELECT id, placed_at AT TIME ZONE CASE WHEN id % 2 = 0 THEN 'Asia/Tokyo' ELSE 'America/Los_Angeles' END, timezone('Europe/Berlin', placed_at) FROM orders
SELECT id, local_ts AT TIME ZONE 'America/New_York', date_trunc('day', ts, 'America/New_York'), ts AT TIME ZONE 'EST', ts AT TIME ZONE INTERVAL '-05:30' FROM events
SELECT now() AT TIME ZONE 'Mars/Olympus'
SELECT INTERVAL '1 mon 3 days' * 1.5, INTERVAL '1 day' / 7, 2 * INTERVAL '90 min', INTERVAL '1 day' = INTERVAL '24 hours', INTERVAL '1' YEAR, INTERVAL '1 2:03' DAY TO MINUTE, 'P1Y2M3DT4H'::interval
SELECT x FROM (VALUES (INTERVAL '1 mon'), ('31 days'), ('700 hours')) v (x) ORDER BY x
SELECT age(TIMESTAMP '2024-03-01', TIMESTAMP '2000-02-29 12:00'), make_date(2024, 2, 29), make_time(1, 2, 3.5), make_timestamp(1, 1, 1, 0, 0, 0), make_interval(days => 3, secs => 1.5), make_timestamptz(2024, 3, 10, 2, 30, 0, 'America/New_York')
SELECT make_date(2023, 2, 29)
SELECT 'soon'::date
SELECT id, date(placed_at), due - placed_at::date, due + 1, due + INTERVAL '1 mon', placed_at::time, extract(isodow FROM due), date_part('week', placed_at) FROM orders
SELECT to_char(placed_at, 'Dy, DD Mon YYYY HH12:MI:SS.MS AM TZ'), to_char(due, 'FMMonth FMDDth, IYYY-"W"IW'), to_char(shipped_at - placed_at, 'DD HH24:MI') FROM orders
SELECT to_date('10/03/2024', 'DD/MM/YYYY'), to_timestamp('2024-03-10 02:30 PM', 'YYYY-MM-DD HH12:MI AM'), to_timestamp(0), to_timestamp(epoch_ms / 1000.0) FROM events
SELECT DATE '0001-01-01' + 1, TIMESTAMP '9999-12-31 23:59:59.999999', date_trunc('century', DATE '1500-06-01'), date_bin('15 min', TIMESTAMP '1066-10-14 09:20', '1000-01-01')
SELECT generate_series(DATE '2024-01-31', DATE '2024-04-30', INTERVAL '1 mon')
SELECT (DATE '2024-01-01', DATE '2024-02-01') OVERLAPS (DATE '2024-01-31', INTERVAL '2 days')
SELECT id FROM orders WHERE placed_at::date = '2024-03-10' OR due > TIMESTAMP '2025-01-05 00:00:01' OR due = TIMESTAMPTZ '2024-01-15 00:00+00'
SET TIME ZONE 'America/New_York'
SHOW timezone
SELECT id, placed_at, placed_at::date, placed_at::text, placed_at + INTERVAL '1 day', placed_at + INTERVAL '24 hours', due::timestamptz, extract(hour FROM placed_at) FROM orders
SELECT placed_at FROM orders WHERE id = 7
SELECT id FROM orders WHERE placed_at::date = '2024-03-10' OR placed_at >= '2025-01-01 07:00'
SELECT id FROM orders WHERE date_trunc('month', placed_at) = '2023-12-01'
SELECT id FROM events WHERE local_ts = ts
SELECT TIMESTAMPTZ '2024-03-10 02:30', TIMESTAMPTZ '2024-11-03 01:30', TIMESTAMPTZ '1800-01-01 00:00+00', ARRAY[TIMESTAMPTZ '2024-07-01'], to_json(TIMESTAMPTZ '2024-07-01')
SELECT generate_series(TIMESTAMPTZ '2024-03-09', '2024-03-12', '1 day')
BEGIN; SET TIME ZONE 'Asia/Tokyo'; ROLLBACK; SHOW timezone
SET TIME ZONE -7
SELECT TIMESTAMPTZ '2024-01-01 00:00+00', current_setting('TimeZone')
SET TIME ZONE INTERVAL '+05:30' HOUR TO MINUTE
SELECT TIMESTAMPTZ '2024-01-01 00:00+00', current_setting('TimeZone')
SET timezone = 'Mars/Olympus'
SELECT to_char(DATE '2024-01-02', 'DD Mon "100%s"')
SELECT t AT TIME ZONE 'MSK', t::timestamptz AT TIME ZONE 'msk', t AT TIME ZONE 'MSD', t AT TIME ZONE 'SGT' FROM unnest('{1900-01-01,1975-01-01,2005-07-01,2011-03-26 22:59:59,2011-03-26 23:00,2011-03-27 02:30,2012-01-01,2014-10-26 01:30,2024-07-01}'::timestamp[]) t
SELECT sum(t), avg(t) FROM unnest('{10:00,23:30}'::time[]) t
SET TIME ZONE 'Asia/Tokyo'
SELECT DISTINCT TIMESTAMP '2020-01-01 10:00', TIMESTAMPTZ '2020-01-01 10:00+00' FROM orders
SELECT min(TIMESTAMP '2020-01-01 10:00'), min(TIMESTAMPTZ '2020-01-01 10:00+00'), max(TIMESTAMP '2020-01-01 10:00') OVER (), max(TIMESTAMPTZ '2020-01-01 10:00+00') OVER () FROM orders
SELECT CASE WHEN id > 3 THEN TIMESTAMP '2020-01-01 10:00' END, CASE WHEN id > 3 THEN TIMESTAMPTZ '2020-01-01 10:00+00' END FROM orders
SELECT TIMESTAMP '2020-01-01 10:00', TIMESTAMPTZ '2020-01-01 10:00+00' FROM orders GROUP BY 1, 2
SET TIME ZONE 'UTC'
