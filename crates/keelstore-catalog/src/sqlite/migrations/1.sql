-- Every `record` is JSON in an envelope. The other columns are there to find records by. Each of
-- those is also in an index, a foreign key or a check, so that a flipped bit is noticed.

-- One row.
CREATE TABLE root (record BLOB NOT NULL) STRICT;

CREATE TABLE tables (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    record BLOB NOT NULL        -- its first schema and its present one
) STRICT;

CREATE TABLE views (name TEXT NOT NULL UNIQUE, record BLOB NOT NULL) STRICT;

CREATE TABLE users (name TEXT NOT NULL UNIQUE, record BLOB NOT NULL) STRICT;

-- Apart from `tables`, so that a commit does not write the definition again.
CREATE TABLE heads (
    table_id INTEGER PRIMARY KEY REFERENCES tables ON DELETE CASCADE,
    record BLOB NOT NULL
) STRICT;

CREATE TABLE log (
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    position INTEGER NOT NULL,
    record BLOB NOT NULL,
    payload BLOB NOT NULL,      -- empty if it is in a file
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
    echo INTEGER AS (at + write) STORED CHECK (echo = at + write),
    PRIMARY KEY (table_id, key)
) STRICT;

CREATE TABLE checkpoints (
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    shard INTEGER NOT NULL,
    position INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (table_id, shard)
) STRICT;

CREATE INDEX checkpoints_by_position ON checkpoints (table_id, position);

CREATE TABLE sources (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    generation INTEGER NOT NULL,
    record BLOB NOT NULL,
    cursor BLOB NOT NULL
) STRICT;

CREATE INDEX sources_by_table ON sources (table_id, generation);

CREATE TABLE source_files (
    source_id INTEGER NOT NULL REFERENCES sources ON DELETE CASCADE,
    path TEXT NOT NULL,
    length INTEGER NOT NULL,    -- of its source's list, once that had it
    PRIMARY KEY (source_id, path)
) STRICT;

CREATE INDEX source_files_in_order ON source_files (source_id, length);

CREATE TABLE replications (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    generation INTEGER NOT NULL,
    record BLOB NOT NULL,
    cursor BLOB NOT NULL
) STRICT;

CREATE INDEX replications_by_table ON replications (table_id, generation);

-- Like source_files, for the sources that came with a replication.
CREATE TABLE carried_files (
    replication_id INTEGER NOT NULL REFERENCES replications ON DELETE CASCADE,
    list TEXT NOT NULL,
    path TEXT NOT NULL,
    length INTEGER NOT NULL,
    PRIMARY KEY (replication_id, list, path)
) STRICT;

CREATE INDEX carried_files_in_order ON carried_files (replication_id, list, length);

-- The finished splits of the round that a replication's cursor is staging.
CREATE TABLE staged (
    replication_id INTEGER NOT NULL REFERENCES replications ON DELETE CASCADE,
    split INTEGER NOT NULL,
    record BLOB NOT NULL,       -- an entry
    PRIMARY KEY (replication_id, split)
) STRICT;

CREATE TABLE rejects (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    table_id INTEGER NOT NULL REFERENCES tables ON DELETE CASCADE,
    at INTEGER NOT NULL,
    record BLOB NOT NULL
) STRICT;

CREATE INDEX rejects_by_time ON rejects (at, table_id);

-- One row, once there has been a cluster.
CREATE TABLE placement (record BLOB NOT NULL) STRICT;

CREATE TABLE nodes (name TEXT NOT NULL UNIQUE, record BLOB NOT NULL) STRICT;
