-- The views of `pg_catalog` and `information_schema`. Each paragraph is one view.

CREATE VIEW pg_tables AS
SELECT nspname AS schemaname, relname AS tablename, pg_get_userbyid(relowner) AS tableowner,
    NULL::TEXT AS tablespace,
    relhasindex AS hasindexes, false AS hasrules, false AS hastriggers, relrowsecurity AS rowsecurity
FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relkind = 'r';

CREATE VIEW pg_views AS
SELECT nspname AS schemaname, relname AS viewname, pg_get_userbyid(relowner) AS viewowner,
    pg_get_viewdef(c.oid) AS definition
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relkind = 'v';

CREATE VIEW pg_matviews AS
SELECT nspname AS schemaname, relname AS matviewname, pg_get_userbyid(relowner) AS matviewowner,
    NULL::text AS tablespace,
    relhasindex AS hasindexes, relispopulated AS ispopulated, pg_get_viewdef(c.oid) AS definition
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relkind = 'm';

CREATE VIEW pg_indexes AS
SELECT nspname AS schemaname, t.relname AS tablename, i.relname AS indexname,
    NULL::TEXT AS tablespace, pg_get_indexdef(i.oid) AS indexdef
FROM pg_catalog.pg_index JOIN pg_catalog.pg_class t ON t.oid = indrelid
    JOIN pg_catalog.pg_class i ON i.oid = indexrelid
    JOIN pg_catalog.pg_namespace n ON n.oid = t.relnamespace;

CREATE VIEW pg_sequences AS
SELECT nspname AS schemaname, relname AS sequencename, pg_get_userbyid(relowner) AS sequenceowner,
    seqtypid::regtype AS data_type, seqstart AS start_value, seqmin AS min_value,
    seqmax AS max_value, seqincrement AS increment_by, seqcycle AS cycle, seqcache AS cache_size,
    pg_sequence_last_value(c.oid::regclass) AS last_value
FROM pg_catalog.pg_sequence JOIN pg_catalog.pg_class c ON c.oid = seqrelid
    JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace;

CREATE VIEW pg_policies AS
SELECT nspname AS schemaname, relname AS tablename, polname AS policyname,
    CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END AS permissive,
    ARRAY(SELECT CASE role WHEN 0 THEN 'public' ELSE pg_get_userbyid(role) END
        FROM unnest(polroles) AS role ORDER BY 1) AS roles,
    CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE'
        WHEN 'd' THEN 'DELETE' ELSE 'ALL' END AS cmd,
    polqual AS qual, polwithcheck AS with_check
FROM pg_catalog.pg_policy JOIN pg_catalog.pg_class c ON c.oid = polrelid
    JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace;

CREATE VIEW pg_user AS
SELECT rolname AS usename, oid AS usesysid, rolcreatedb AS usecreatedb, rolsuper AS usesuper,
    rolreplication AS userepl, rolbypassrls AS usebypassrls, rolpassword AS passwd,
    rolvaliduntil AS valuntil, rolconfig AS useconfig
FROM pg_catalog.pg_roles WHERE rolcanlogin;

CREATE VIEW pg_stat_user_tables AS
SELECT c.oid AS relid, nspname AS schemaname, relname, NULL::BIGINT AS seq_scan,
    NULL::BIGINT AS seq_tup_read, NULL::BIGINT AS idx_scan, NULL::BIGINT AS idx_tup_fetch,
    NULL::BIGINT AS n_tup_ins, NULL::BIGINT AS n_tup_upd, NULL::BIGINT AS n_tup_del,
    t.rows AS n_live_tup, NULL::BIGINT AS n_dead_tup, NULL::TIMESTAMPTZ AS last_vacuum,
    NULL::TIMESTAMPTZ AS last_autovacuum, NULL::TIMESTAMPTZ AS last_analyze,
    NULL::TIMESTAMPTZ AS last_autoanalyze
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    LEFT JOIN system.tables t
        ON t.name = CASE nspname WHEN 'public' THEN '' ELSE nspname || '.' END || relname
WHERE relkind = 'r';

CREATE VIEW pg_stat_all_tables AS
SELECT * FROM pg_catalog.pg_stat_user_tables;

CREATE VIEW information_schema.schemata AS
SELECT 'keelstore' AS catalog_name, nspname::TEXT AS schema_name,
    pg_get_userbyid(nspowner) AS schema_owner
FROM pg_catalog.pg_namespace WHERE has_schema_privilege(oid, 'USAGE, CREATE');

CREATE VIEW information_schema.tables AS
SELECT 'keelstore' AS table_catalog, nspname::TEXT AS table_schema, relname::TEXT AS table_name,
    CASE WHEN relkind = 'v' THEN 'VIEW' WHEN relpersistence = 't' THEN 'LOCAL TEMPORARY'
        ELSE 'BASE TABLE' END AS table_type,
    CASE relkind WHEN 'r' THEN 'YES' ELSE 'NO' END AS is_insertable_into, 'NO' AS is_typed
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'v') AND has_any_column_privilege(c.oid, 'SELECT, INSERT, UPDATE, DELETE')
ORDER BY 2, 3;

CREATE VIEW information_schema.views AS
SELECT 'keelstore' AS table_catalog, schemaname::TEXT AS table_schema, viewname::TEXT AS table_name,
    definition AS view_definition, 'NONE' AS check_option, 'NO' AS is_updatable,
    'NO' AS is_insertable_into
FROM pg_catalog.pg_views;

CREATE VIEW information_schema.columns AS
SELECT 'keelstore' AS table_catalog, n.nspname::TEXT AS table_schema, relname::TEXT AS table_name,
    attname::TEXT AS column_name, attnum::INT AS ordinal_position, adbin AS column_default,
    CASE WHEN attnotnull THEN 'NO' ELSE 'YES' END AS is_nullable,
    CASE WHEN typelem <> 0 THEN 'ARRAY' WHEN typtype = 'e' THEN 'USER-DEFINED'
        ELSE format_type(atttypid, NULL) END AS data_type,
    CASE WHEN typname IN ('varchar', 'bpchar') THEN nullif(atttypmod, -1) - 4
        END AS character_maximum_length,
    CASE WHEN typname IN ('varchar', 'bpchar', 'text')
        THEN coalesce(4 * (nullif(atttypmod, -1) - 4), 1073741824) END AS character_octet_length,
    CASE typname WHEN 'numeric' THEN (nullif(atttypmod, -1) - 4) >> 16
        WHEN 'int2' THEN 16 WHEN 'int4' THEN 32 WHEN 'int8' THEN 64
        WHEN 'float4' THEN 24 WHEN 'float8' THEN 53 END AS numeric_precision,
    CASE WHEN typname = 'numeric' THEN 10 WHEN typcategory = 'N' THEN 2
        END AS numeric_precision_radix,
    CASE WHEN typname = 'numeric' THEN (nullif(atttypmod, -1) - 4) & 65535
        WHEN typname IN ('int2', 'int4', 'int8') THEN 0 END AS numeric_scale,
    CASE WHEN typname = 'date' THEN 0
        WHEN typcategory IN ('D', 'T') THEN coalesce(nullif(atttypmod, -1), 6)
        END AS datetime_precision,
    NULL::TEXT AS interval_type, NULL::TEXT AS character_set_name, NULL::TEXT AS collation_name,
    NULL::TEXT AS domain_schema, NULL::TEXT AS domain_name, 'keelstore' AS udt_catalog,
    u.nspname::TEXT AS udt_schema, typname::TEXT AS udt_name,
    CASE attidentity WHEN '' THEN 'NO' ELSE 'YES' END AS is_identity,
    CASE attidentity WHEN 'a' THEN 'ALWAYS' WHEN 'd' THEN 'BY DEFAULT' END AS identity_generation,
    'NEVER' AS is_generated, NULL::TEXT AS generation_expression,
    CASE relkind WHEN 'r' THEN 'YES' ELSE 'NO' END AS is_updatable
FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_class c ON c.oid = attrelid
    JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    JOIN pg_catalog.pg_type t ON t.oid = atttypid
    JOIN pg_catalog.pg_namespace u ON u.oid = typnamespace
    LEFT JOIN pg_catalog.pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE relkind IN ('r', 'v') AND has_column_privilege(c.oid, attnum, 'SELECT, INSERT, UPDATE')
ORDER BY 2, 3, 5;

CREATE VIEW information_schema.sequences AS
SELECT 'keelstore' AS sequence_catalog, nspname::TEXT AS sequence_schema,
    relname::TEXT AS sequence_name, format_type(seqtypid, NULL) AS data_type,
    seqstart::TEXT AS start_value, seqmin::TEXT AS minimum_value, seqmax::TEXT AS maximum_value,
    seqincrement::TEXT AS increment, 'NO' AS cycle_option
FROM pg_catalog.pg_sequence JOIN pg_catalog.pg_class c ON c.oid = seqrelid
    JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE c.oid NOT IN (SELECT objid FROM pg_catalog.pg_depend WHERE deptype = 'i');

CREATE VIEW information_schema.table_constraints AS
SELECT 'keelstore' AS constraint_catalog, nspname::TEXT AS constraint_schema,
    conname::TEXT AS constraint_name, 'keelstore' AS table_catalog, nspname::TEXT AS table_schema,
    relname::TEXT AS table_name, 'PRIMARY KEY' AS constraint_type, 'NO' AS is_deferrable,
    'NO' AS initially_deferred, 'YES' AS enforced
FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_class c ON c.oid = conrelid
    JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace;

CREATE VIEW information_schema.key_column_usage AS
SELECT 'keelstore' AS constraint_catalog, nspname::TEXT AS constraint_schema,
    conname::TEXT AS constraint_name, 'keelstore' AS table_catalog, nspname::TEXT AS table_schema,
    relname::TEXT AS table_name, attname::TEXT AS column_name, attnum::INT AS ordinal_position,
    NULL::INT AS position_in_unique_constraint
FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_class c ON c.oid = conrelid
    JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
    JOIN pg_catalog.pg_attribute ON attrelid = conindid;

CREATE VIEW information_schema.constraint_column_usage AS
SELECT table_catalog, table_schema, table_name, column_name, constraint_catalog, constraint_schema,
    constraint_name
FROM information_schema.key_column_usage;

CREATE VIEW information_schema.role_table_grants AS
SELECT * FROM information_schema.table_privileges;
