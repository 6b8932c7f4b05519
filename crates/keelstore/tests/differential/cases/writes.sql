CREATE TABLE stock (id INT PRIMARY KEY, qty INT, note TEXT)
CREATE TABLE moves (id INT, qty INT)
INSERT INTO stock SELECT g, g * 10, 'n' || g FROM generate_series(1, 6) g RETURNING *, qty + 1 AS more
INSERT INTO moves VALUES (1, 5), (2, -20), (2, -20), (9, 1), (NULL, NULL) RETURNING moves.*
-- A table without a key.
UPDATE moves SET qty = qty + 1 WHERE id = 2 RETURNING *
SELECT * FROM moves
DELETE FROM moves WHERE id IS NULL RETURNING qty
DELETE FROM moves m WHERE m.id = 2 AND qty = (SELECT min(qty) FROM moves)
SELECT * FROM moves
BEGIN
INSERT INTO moves VALUES (2, -20), (3, 3), (4, 4)
UPDATE moves SET qty = qty * 2 WHERE id IN (1, 3)
SAVEPOINT s
DELETE FROM moves
SELECT count(*) FROM moves
ROLLBACK TO s
DELETE FROM moves WHERE id = 4
UPDATE moves SET qty = qty + 1 WHERE id = 3
SELECT * FROM moves
COMMIT
SELECT * FROM moves
-- Joins.
UPDATE stock SET qty = stock.qty + m.qty FROM moves m WHERE m.id = stock.id RETURNING stock.id, stock.qty, m.qty
UPDATE stock s SET (qty, note) = (v.qty, v.note) FROM (VALUES (4, 0, 'four'), (8, 0, 'none')) v (id, qty, note) WHERE v.id = s.id
UPDATE stock SET note = 'once', qty = qty + 1 FROM generate_series(1, 3) g WHERE id = 5 RETURNING id, qty
UPDATE moves SET qty = s.qty FROM stock s JOIN customers c ON c.id = s.id WHERE s.id = moves.id
UPDATE stock SET qty = qty FROM moves
UPDATE stock SET note = DEFAULT WHERE id = 6 RETURNING note
SELECT * FROM stock
SELECT * FROM moves
DELETE FROM stock USING moves WHERE moves.id = stock.id AND moves.id < 2 RETURNING stock.*
DELETE FROM moves USING stock a, stock b WHERE a.id = moves.id AND moves.id = 3
SELECT * FROM moves
INSERT INTO stock VALUES (2, 1, 'x'), (20, 2, 'y') ON CONFLICT (id) DO UPDATE SET qty = excluded.qty, note = excluded.note RETURNING *
UPDATE stock SET qty = 1 WHERE false RETURNING id
UPDATE stock SET qty = 1 RETURNING missing
UPDATE stock SET qty = 7 WHERE id = 2 RETURNING 1 / (qty - 7)
SELECT * FROM stock
-- MERGE.
MERGE INTO stock s USING (VALUES (2, 5), (3, 0), (4, -1), (30, 3), (31, -1)) m (id, qty) ON s.id = m.id WHEN MATCHED AND m.qty = 0 THEN DELETE WHEN MATCHED AND m.qty < 0 THEN DO NOTHING WHEN MATCHED THEN UPDATE SET qty = s.qty + m.qty WHEN NOT MATCHED AND m.qty > 0 THEN INSERT (id, qty) VALUES (m.id, m.qty)
SELECT * FROM stock
MERGE INTO stock USING (VALUES (2), (2)) m (id) ON stock.id = m.id WHEN MATCHED THEN UPDATE SET qty = 0
MERGE INTO stock USING (VALUES (2), (2)) m (id) ON stock.id = m.id WHEN NOT MATCHED THEN INSERT VALUES (m.id)
MERGE INTO stock USING (SELECT min(qty) AS z FROM stock) m ON false WHEN MATCHED THEN UPDATE SET qty = 1 / z WHEN NOT MATCHED THEN INSERT VALUES (40, DEFAULT, 'forty')
MERGE INTO moves USING stock ON moves.id = stock.id WHEN MATCHED THEN UPDATE SET qty = -stock.qty WHEN NOT MATCHED THEN INSERT VALUES (stock.id, stock.qty)
SELECT * FROM stock
SELECT * FROM moves
ALTER TABLE moves ALTER qty TYPE TEXT USING qty || ' pieces'
DELETE FROM moves WHERE qty LIKE '-%'
SELECT * FROM moves
DROP TABLE stock, moves
