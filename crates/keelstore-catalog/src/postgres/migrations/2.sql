-- Without a key, a database that has a publication FOR ALL TABLES refuses every update of this row.
ALTER TABLE keelstore.root ADD PRIMARY KEY (identity);

-- How much any row can still grow, as far as that is proved.
ALTER TABLE keelstore.tables ADD headroom BIGINT NOT NULL DEFAULT 0;
ALTER TABLE keelstore.tables ALTER headroom SET DEFAULT (1::BIGINT << 60) - 1;

-- An idempotency key also holds under the name that its write used, so it outlives its table. The
-- name becomes NULL once a new table has been created under it.
ALTER TABLE keelstore.idempotency_keys
    DROP CONSTRAINT idempotency_keys_table_id_fkey, ADD name TEXT;
UPDATE keelstore.idempotency_keys SET name = tables.name FROM keelstore.tables WHERE id = table_id;
CREATE INDEX ON keelstore.idempotency_keys (name, key);

-- Has a row while old pages may still hold the unencrypted passwords of format 1.
CREATE TABLE keelstore.unscrubbed (one BOOLEAN PRIMARY KEY);
INSERT INTO keelstore.unscrubbed SELECT true FROM keelstore.root;

-- Setting a column's type, even to the same one, discards the samples that statistics keep of it.
ALTER TABLE keelstore.sources ALTER record TYPE BYTEA, ALTER record SET STATISTICS 0;
ALTER TABLE keelstore.replications ALTER record TYPE BYTEA, ALTER record SET STATISTICS 0;

-- Schemas, enums, and sequences that no column has yet.
CREATE TABLE keelstore.objects (kind TEXT, name TEXT, record BYTEA NOT NULL, PRIMARY KEY (kind, name));
ALTER TABLE keelstore.objects ALTER record SET STATISTICS 0;

-- The last value that each serial column has given out.
CREATE TABLE keelstore.counters (
    table_id BIGINT REFERENCES keelstore.tables ON DELETE CASCADE,
    column_id BIGINT,
    last BIGINT NOT NULL,
    PRIMARY KEY (table_id, column_id)
) WITH (fillfactor = 20);

-- Has a row for each table whose number of shards was ever changed. From then on, `tables.shards` is the
-- number of the table's checkpoints.
CREATE TABLE keelstore.shardings (
    table_id BIGINT PRIMARY KEY REFERENCES keelstore.tables ON DELETE CASCADE,
    record BYTEA NOT NULL
);

CREATE TABLE keelstore.mirrors (
    id BIGINT PRIMARY KEY,
    generation BIGINT NOT NULL,
    record BYTEA NOT NULL,
    sequence BIGINT NOT NULL,
    cursor BYTEA NOT NULL
) WITH (fillfactor = 20);
ALTER TABLE keelstore.mirrors ALTER record SET STATISTICS 0;

-- How far each of a mirror's tables has come, under its name in the source.
CREATE TABLE keelstore.mirrored_tables (
    mirror_id BIGINT REFERENCES keelstore.mirrors ON DELETE CASCADE,
    schema_name TEXT,
    name TEXT,
    record BYTEA NOT NULL,
    PRIMARY KEY (mirror_id, schema_name, name)
);

-- The old checkpoints and the archived log from which a table's past is read.
CREATE TABLE keelstore.history (
    table_id BIGINT REFERENCES keelstore.tables ON DELETE CASCADE,
    number BIGINT,
    is_base BOOLEAN NOT NULL,
    record BYTEA NOT NULL,
    PRIMARY KEY (table_id, number)
);
