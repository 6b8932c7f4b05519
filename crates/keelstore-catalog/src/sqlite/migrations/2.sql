-- An idempotency key also holds under the name that its write used, so it outlives its table.
CREATE TABLE named_keys (
    table_id INTEGER NOT NULL,
    key TEXT NOT NULL,
    at INTEGER NOT NULL,
    write INTEGER NOT NULL,     -- how many writes the table had taken
    record BLOB NOT NULL,
    name TEXT,                  -- NULL once a new table has been created under it
    echo INTEGER AS (at + write) STORED CHECK (echo = at + write),
    PRIMARY KEY (table_id, key)
) STRICT;

INSERT INTO named_keys
SELECT table_id, key, at, write, keys.record, name
FROM idempotency_keys keys JOIN tables ON id = table_id;

DROP TABLE idempotency_keys;
ALTER TABLE named_keys RENAME TO idempotency_keys;
CREATE INDEX idempotency_keys_by_name ON idempotency_keys (name, key);

-- Has a row while freed pages may still hold the unencrypted passwords of format 1.
CREATE TABLE unscrubbed (one INTEGER PRIMARY KEY) STRICT;
INSERT INTO unscrubbed SELECT 1 FROM root;

-- Schemas, enums, and sequences that no column has yet.
CREATE TABLE objects (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (kind, name)
) STRICT;

-- The last value that each serial column has given out.
CREATE TABLE counters (
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    column_id INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (table_id, column_id)
) STRICT;

CREATE TABLE mirrors (
    id INTEGER PRIMARY KEY,
    generation INTEGER NOT NULL,
    record BLOB NOT NULL,
    cursor BLOB NOT NULL
) STRICT;

-- How far each of a mirror's tables has come, under its name in the source.
CREATE TABLE mirrored_tables (
    mirror_id INTEGER NOT NULL REFERENCES mirrors ON DELETE CASCADE,
    schema_name TEXT NOT NULL,
    name TEXT NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (mirror_id, schema_name, name)
) STRICT;

-- The old checkpoints and the archived log from which a table's past is read.
CREATE TABLE history (
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    number INTEGER NOT NULL,
    is_base INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (table_id, number)
) STRICT;
