-- Every `record` is sealed JSON. The other columns are there to find records by.

-- One row.
CREATE TABLE catalog (
    identity INTEGER NOT NULL,
    last_id INTEGER NOT NULL,   -- of a table or a source
    revision INTEGER NOT NULL   -- raised by every change to a definition
) STRICT;

CREATE TABLE tables (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    record BLOB NOT NULL
) STRICT;

-- Apart from `tables`, so that a commit does not write the definition again.
CREATE TABLE heads (
    table_id INTEGER PRIMARY KEY REFERENCES tables ON DELETE CASCADE,
    record BLOB NOT NULL
) STRICT;

CREATE TABLE log (
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    position INTEGER NOT NULL,
    has_file INTEGER NOT NULL,
    record BLOB NOT NULL,
    payload BLOB NOT NULL,
    PRIMARY KEY (table_id, position)
) STRICT;

-- Kept as long as the table: no clock can say when a lost commit will no longer arrive.
CREATE TABLE writers (
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    writer INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (table_id, writer)
) STRICT;

CREATE TABLE idempotency_keys (
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    key TEXT NOT NULL,
    at INTEGER NOT NULL,
    write INTEGER NOT NULL,     -- how many writes the table had taken
    record BLOB NOT NULL,
    PRIMARY KEY (table_id, key)
) STRICT;

CREATE TABLE checkpoints (
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    shard INTEGER NOT NULL,
    position INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (table_id, shard)
) STRICT;

CREATE TABLE sources (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    generation INTEGER NOT NULL,
    record BLOB NOT NULL,
    cursor BLOB NOT NULL
) STRICT;

CREATE TABLE rejects (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    at INTEGER NOT NULL,
    record BLOB NOT NULL
) STRICT;

CREATE INDEX rejects_by_time ON rejects (at);
