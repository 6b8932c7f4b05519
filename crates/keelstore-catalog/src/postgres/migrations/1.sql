-- Every `record`, `schema` and `cursor` is sealed JSON. The other columns are what statements here
-- find records by, or decide on. Unsigned numbers keep their bits in a BIGINT.

CREATE SCHEMA IF NOT EXISTS keelstore;

-- One row. Every change to a definition locks it first, and raises its revision.
CREATE TABLE keelstore.root (
    identity BIGINT NOT NULL,
    format_version BIGINT NOT NULL,
    last_id BIGINT NOT NULL DEFAULT 0,
    revision BIGINT NOT NULL DEFAULT 0
);

-- One row, once anything has been placed.
CREATE TABLE keelstore.placement (one BOOLEAN PRIMARY KEY DEFAULT true, record BYTEA NOT NULL);

CREATE TABLE keelstore.nodes (name TEXT PRIMARY KEY, record BYTEA NOT NULL) WITH (fillfactor = 20);

CREATE TABLE keelstore.views (name TEXT PRIMARY KEY, record BYTEA NOT NULL);

CREATE TABLE keelstore.users (name TEXT PRIMARY KEY, record BYTEA NOT NULL);

-- A table's row is the lock that orders its commits, checkpoints and epochs.
CREATE TABLE keelstore.tables (
    id BIGINT PRIMARY KEY,
    name TEXT NOT NULL,
    shards BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    first_schema BYTEA NOT NULL,
    schema BYTEA NOT NULL,
    position BIGINT NOT NULL DEFAULT 0,
    entry_id BIGINT NOT NULL DEFAULT 0,
    committed_at BIGINT NOT NULL DEFAULT 0,
    writes BIGINT NOT NULL DEFAULT 0,
    epoch BIGINT NOT NULL DEFAULT 0,
    checkpoints BIGINT NOT NULL DEFAULT 0,
    flushed BIGINT NOT NULL DEFAULT 0
) WITH (fillfactor = 20);

CREATE TABLE keelstore.log (
    table_id BIGINT REFERENCES keelstore.tables ON DELETE CASCADE,
    position BIGINT,
    previous_id BIGINT NOT NULL,
    committed_at BIGINT NOT NULL,
    ends_commit BOOLEAN NOT NULL,
    payload_bytes BIGINT NOT NULL,
    record BYTEA NOT NULL,
    payload BYTEA NOT NULL,     -- empty if it is in a file
    PRIMARY KEY (table_id, position)
);

-- It is gone within a minute, so compressing it would only slow commits down.
-- Statistics would keep samples of it.
ALTER TABLE keelstore.log ALTER payload SET STORAGE EXTERNAL, ALTER payload SET STATISTICS 0;

-- Kept as long as the table: no clock can say when a lost commit will no longer arrive.
CREATE TABLE keelstore.writers (
    table_id BIGINT REFERENCES keelstore.tables ON DELETE CASCADE,
    writer BIGINT,
    sequence BIGINT NOT NULL,
    answer JSONB NOT NULL,
    PRIMARY KEY (table_id, writer)
) WITH (fillfactor = 20);

CREATE TABLE keelstore.idempotency_keys (
    table_id BIGINT REFERENCES keelstore.tables ON DELETE CASCADE,
    key TEXT,
    at BIGINT NOT NULL,
    write BIGINT NOT NULL,      -- how many writes the table had taken
    request TEXT NOT NULL,
    receipt JSONB NOT NULL,
    PRIMARY KEY (table_id, key)
);

CREATE TABLE keelstore.checkpoints (
    table_id BIGINT REFERENCES keelstore.tables ON DELETE CASCADE,
    shard BIGINT,
    sequence BIGINT NOT NULL,
    position BIGINT NOT NULL,
    record BYTEA NOT NULL,
    PRIMARY KEY (table_id, shard)
);

CREATE TABLE keelstore.sources (
    id BIGINT PRIMARY KEY,
    name TEXT NOT NULL,
    table_id BIGINT NOT NULL REFERENCES keelstore.tables ON DELETE CASCADE,
    generation BIGINT NOT NULL DEFAULT 0,
    record BYTEA NOT NULL,
    sequence BIGINT NOT NULL,   -- of the cursor
    cursor BYTEA NOT NULL
) WITH (fillfactor = 20);

CREATE TABLE keelstore.source_files (
    source_id BIGINT REFERENCES keelstore.sources ON DELETE CASCADE,
    path TEXT,
    length BIGINT NOT NULL,     -- of its source's list, once that had it
    PRIMARY KEY (source_id, path)
);

CREATE INDEX ON keelstore.source_files (source_id, length);

CREATE TABLE keelstore.replications (
    id BIGINT PRIMARY KEY,
    name TEXT NOT NULL,
    table_id BIGINT NOT NULL REFERENCES keelstore.tables ON DELETE CASCADE,
    record BYTEA NOT NULL,
    cursor BYTEA NOT NULL,
    generation BIGINT NOT NULL DEFAULT 0,
    sequence BIGINT NOT NULL DEFAULT 0, -- of the cursor
    splits BIGINT NOT NULL DEFAULT 0    -- how many are staged
) WITH (fillfactor = 20);

-- Like source_files, for the sources that came with a replication.
CREATE TABLE keelstore.carried_files (
    replication_id BIGINT REFERENCES keelstore.replications ON DELETE CASCADE,
    list TEXT,
    path TEXT,
    length BIGINT NOT NULL,
    PRIMARY KEY (replication_id, list, path)
);

CREATE INDEX ON keelstore.carried_files (replication_id, list, length);

-- The finished splits of the round that a replication's cursor is staging.
CREATE TABLE keelstore.staged (
    replication_id BIGINT REFERENCES keelstore.replications ON DELETE CASCADE,
    split BIGINT,
    record BYTEA NOT NULL,      -- an entry
    PRIMARY KEY (replication_id, split)
);

CREATE TABLE keelstore.rejects (
    number BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    table_id BIGINT NOT NULL REFERENCES keelstore.tables ON DELETE CASCADE,
    at BIGINT NOT NULL,
    record BYTEA NOT NULL
);

CREATE INDEX ON keelstore.rejects (at);
ALTER TABLE keelstore.rejects ALTER record SET STATISTICS 0;
