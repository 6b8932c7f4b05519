-- The parts of PostgreSQL 15's catalog that tools read. A column's name has one type throughout.
-- An array is JSON, and a vector is numbers between spaces.

CREATE TABLE pg_namespace (oid INT, nspname TEXT, nspowner INT DEFAULT 10, nspacl TEXT_ARRAY);
INSERT INTO pg_namespace (oid, nspname)
VALUES (11, 'pg_catalog'), (12, 'information_schema'), (13, 'system'), (2200, 'public');

CREATE TABLE pg_database (
    oid INT DEFAULT 5, datname TEXT DEFAULT 'keelstore', datdba INT DEFAULT 10,
    encoding INT DEFAULT 6, datlocprovider TEXT DEFAULT 'c', datistemplate BOOLEAN DEFAULT 0,
    datallowconn BOOLEAN DEFAULT 1, datconnlimit INT DEFAULT -1, dattablespace INT DEFAULT 0,
    datcollate TEXT DEFAULT 'C', datctype TEXT DEFAULT 'C', daticulocale TEXT, datacl TEXT_ARRAY
);
INSERT INTO pg_database DEFAULT VALUES;

CREATE TABLE pg_am (oid INT, amname TEXT, amtype TEXT);
INSERT INTO pg_am VALUES (2, 'keelstore', 't'), (405, 'hash', 'i');

CREATE TABLE pg_class (
    oid INTEGER PRIMARY KEY, relname TEXT, relnamespace INT, reltype INT DEFAULT 0,
    reloftype INT DEFAULT 0, relowner INT DEFAULT 10, relam INT, reltablespace INT DEFAULT 0,
    relpages INT DEFAULT 0, reltuples INT DEFAULT -1, reltoastrelid INT DEFAULT 0,
    relhasindex BOOLEAN, relisshared BOOLEAN DEFAULT 0, relpersistence TEXT DEFAULT 'p',
    relkind TEXT, relnatts INT, relchecks INT DEFAULT 0, relhasrules BOOLEAN DEFAULT 0,
    relhastriggers BOOLEAN DEFAULT 0, relhassubclass BOOLEAN DEFAULT 0,
    relrowsecurity BOOLEAN DEFAULT 0, relforcerowsecurity BOOLEAN DEFAULT 0,
    relispopulated BOOLEAN DEFAULT 1, relreplident TEXT DEFAULT 'd',
    relispartition BOOLEAN DEFAULT 0, relacl TEXT_ARRAY, reloptions TEXT_ARRAY, relpartbound TEXT
);

CREATE TABLE pg_attribute (
    attrelid INT, attname TEXT, atttypid INT, attstattarget INT DEFAULT -1, attlen INT, attnum INT,
    attndims INT, atttypmod INT, attstorage TEXT DEFAULT 'p', attcompression TEXT DEFAULT '',
    attnotnull BOOLEAN, atthasdef BOOLEAN, attidentity TEXT DEFAULT '', attgenerated TEXT DEFAULT '',
    attisdropped BOOLEAN DEFAULT 0, attislocal BOOLEAN DEFAULT 1, attinhcount INT DEFAULT 0,
    attcollation INT DEFAULT 0, attacl TEXT_ARRAY, attoptions TEXT_ARRAY, attfdwoptions TEXT_ARRAY,
    PRIMARY KEY (attrelid, attnum)
);

CREATE TABLE pg_attrdef (oid INT, adrelid INT, adnum INT, adbin TEXT, PRIMARY KEY (adrelid, adnum));

CREATE TABLE pg_type (
    oid INTEGER PRIMARY KEY, typname TEXT, typnamespace INT DEFAULT 11, typowner INT DEFAULT 10,
    typlen INT, typtype TEXT DEFAULT 'b', typcategory TEXT, typisdefined BOOLEAN DEFAULT 1,
    typdelim TEXT DEFAULT ',', typrelid INT DEFAULT 0, typelem INT, typarray INT, typinput TEXT,
    typreceive TEXT, typstorage TEXT DEFAULT 'p', typnotnull BOOLEAN DEFAULT 0,
    typbasetype INT DEFAULT 0, typtypmod INT DEFAULT -1, typndims INT DEFAULT 0,
    typcollation INT DEFAULT 0, typdefault TEXT, typacl TEXT_ARRAY
);

CREATE TABLE pg_index (
    indexrelid INTEGER PRIMARY KEY, indrelid INT, indnatts INT, indnkeyatts INT,
    indisunique BOOLEAN DEFAULT 1, indnullsnotdistinct BOOLEAN, indisprimary BOOLEAN DEFAULT 1,
    indisexclusion BOOLEAN DEFAULT 0, indimmediate BOOLEAN DEFAULT 1,
    indisclustered BOOLEAN DEFAULT 0, indisvalid BOOLEAN DEFAULT 1, indisready BOOLEAN DEFAULT 1,
    indislive BOOLEAN DEFAULT 1, indisreplident BOOLEAN DEFAULT 0, indkey TEXT, indcollation TEXT,
    indclass TEXT, indoption TEXT, indexprs TEXT, indpred TEXT
);

CREATE TABLE pg_constraint (
    oid INTEGER PRIMARY KEY, conname TEXT, connamespace INT DEFAULT 2200, contype TEXT DEFAULT 'p',
    condeferrable BOOLEAN DEFAULT 0, condeferred BOOLEAN DEFAULT 0, convalidated BOOLEAN DEFAULT 1,
    conrelid INT, contypid INT DEFAULT 0, conindid INT, conparentid INT DEFAULT 0,
    confrelid INT DEFAULT 0, confupdtype TEXT DEFAULT ' ', confdeltype TEXT DEFAULT ' ',
    confmatchtype TEXT DEFAULT ' ', conislocal BOOLEAN DEFAULT 1, coninhcount INT DEFAULT 0,
    connoinherit BOOLEAN DEFAULT 1, conkey INT_ARRAY, confkey INT_ARRAY, conbin TEXT
);

CREATE TABLE pg_roles (
    oid INT, rolname TEXT, rolsuper BOOLEAN, rolinherit BOOLEAN DEFAULT 1,
    rolcreaterole BOOLEAN AS (rolsuper), rolcreatedb BOOLEAN DEFAULT 0,
    rolcanlogin BOOLEAN DEFAULT 1, rolreplication BOOLEAN DEFAULT 0, rolconnlimit INT DEFAULT -1,
    rolvaliduntil TEXT, rolbypassrls BOOLEAN DEFAULT 0
);

CREATE TABLE pg_settings (name TEXT, setting TEXT);

-- What Keelstore has none of.
CREATE TABLE pg_auth_members (roleid INT, member INT);
CREATE TABLE pg_collation (oid INT, collname TEXT, collnamespace INT);
CREATE TABLE pg_depend (classid INT, objid INT, objsubid INT, refclassid INT, refobjid INT,
    refobjsubid INT, deptype TEXT);
CREATE TABLE pg_description (objoid INT, classoid INT, objsubid INT, description TEXT);
CREATE TABLE pg_enum (oid INT, enumtypid INT, enumsortorder INT, enumlabel TEXT);
CREATE TABLE pg_extension (oid INT, extname TEXT, extnamespace INT, extversion TEXT);
CREATE TABLE pg_inherits (inhrelid INT, inhparent INT, inhseqno INT, inhdetachpending BOOLEAN);
CREATE TABLE pg_opclass (oid INT, opcname TEXT, opcmethod INT, opcdefault BOOLEAN);
CREATE TABLE pg_policy (oid INT, polname TEXT, polrelid INT, polcmd TEXT, polpermissive BOOLEAN,
    polroles INT_ARRAY, polqual TEXT, polwithcheck TEXT);
CREATE TABLE pg_proc (oid INT, proname TEXT, pronamespace INT, proowner INT, prokind TEXT,
    prorettype INT, proargtypes TEXT, proargnames TEXT_ARRAY, proargmodes TEXT_ARRAY,
    proallargtypes INT_ARRAY);
CREATE TABLE pg_publication (oid INT, pubname TEXT, puballtables BOOLEAN);
CREATE TABLE pg_publication_namespace (oid INT, pnpubid INT, pnnspid INT);
CREATE TABLE pg_publication_rel (oid INT, prpubid INT, prrelid INT, prqual TEXT, prattrs TEXT);
CREATE TABLE pg_range (rngtypid INT, rngsubtype INT);
CREATE TABLE pg_rewrite (oid INT, rulename TEXT, ev_class INT, ev_enabled TEXT);
CREATE TABLE pg_sequence (seqrelid INT, seqtypid INT, seqstart INT, seqincrement INT, seqmax INT,
    seqmin INT, seqcache INT, seqcycle BOOLEAN);
CREATE TABLE pg_statistic_ext (oid INT, stxrelid INT, stxname TEXT, stxnamespace INT,
    stxstattarget INT, stxkeys TEXT, stxkind TEXT_ARRAY);
CREATE TABLE pg_tablespace (oid INT, spcname TEXT);
CREATE TABLE pg_trigger (oid INT, tgrelid INT, tgname TEXT, tgenabled TEXT, tgisinternal BOOLEAN);

CREATE VIEW pg_tables AS
SELECT nspname AS schemaname, relname AS tablename, 'admin' AS tableowner, relhasindex AS hasindexes
FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'r';

CREATE VIEW pg_views AS
SELECT nspname AS schemaname, relname AS viewname, 'admin' AS viewowner,
    _definition(c.oid, 0) AS definition
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'v';

CREATE VIEW pg_indexes AS
SELECT 'public' AS schemaname, t.relname AS tablename, i.relname AS indexname,
    _definition(i.oid, 0) AS indexdef
FROM pg_index JOIN pg_class t ON t.oid = indrelid JOIN pg_class i ON i.oid = indexrelid;

CREATE VIEW "information_schema.schemata" AS
SELECT 'keelstore' AS catalog_name, nspname AS schema_name, 'admin' AS schema_owner
FROM pg_namespace;

CREATE VIEW "information_schema.tables" AS
SELECT 'keelstore' AS table_catalog, nspname AS table_schema, relname AS table_name,
    iif(relkind = 'r', 'BASE TABLE', 'VIEW') AS table_type
FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind <> 'i' ORDER BY 2, 3;

CREATE VIEW "information_schema.views" AS
SELECT 'keelstore' AS table_catalog, schemaname AS table_schema, viewname AS table_name,
    definition AS view_definition
FROM pg_views;

CREATE VIEW "information_schema.columns" AS
SELECT 'keelstore' AS table_catalog, nspname AS table_schema, relname AS table_name,
    attname AS column_name, attnum AS ordinal_position, adbin AS column_default,
    iif(attnotnull, 'NO', 'YES') AS is_nullable,
    iif(typelem, 'ARRAY', _format_type(atttypid, -1)) AS data_type,
    CAST(NULL AS INT) AS character_maximum_length,
    CAST(CASE typname WHEN 'numeric' THEN (nullif(atttypmod, -1) - 4) >> 16 WHEN 'int2' THEN 16
        WHEN 'int4' THEN 32 WHEN 'int8' THEN 64 WHEN 'float4' THEN 24 WHEN 'float8' THEN 53
    END AS INT) AS numeric_precision,
    CAST(CASE WHEN typname = 'numeric' THEN (nullif(atttypmod, -1) - 4) & 65535
        WHEN typname IN ('int2', 'int4', 'int8') THEN 0 END AS INT) AS numeric_scale,
    CAST(CASE WHEN typname = 'date' THEN 0 WHEN typcategory IN ('D', 'T') THEN 6
    END AS INT) AS datetime_precision,
    'pg_catalog' AS udt_schema, typname AS udt_name, 'NO' AS is_identity, 'NEVER' AS is_generated
FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE relkind <> 'i' ORDER BY 2, 3, 5;

CREATE VIEW "information_schema.table_constraints" AS
SELECT 'keelstore' AS constraint_catalog, 'public' AS constraint_schema, conname AS constraint_name,
    'keelstore' AS table_catalog, 'public' AS table_schema, relname AS table_name,
    'PRIMARY KEY' AS constraint_type, 'NO' AS is_deferrable, 'NO' AS initially_deferred
FROM pg_constraint JOIN pg_class c ON c.oid = conrelid;

CREATE VIEW "information_schema.key_column_usage" AS
SELECT 'keelstore' AS constraint_catalog, 'public' AS constraint_schema, conname AS constraint_name,
    'keelstore' AS table_catalog, 'public' AS table_schema, relname AS table_name,
    attname AS column_name, attnum AS ordinal_position
FROM pg_constraint JOIN pg_class c ON c.oid = conrelid JOIN pg_attribute ON attrelid = conindid;

CREATE VIEW "information_schema.constraint_column_usage" AS
SELECT table_catalog, table_schema, table_name, column_name, constraint_catalog, constraint_schema,
    constraint_name
FROM "information_schema.key_column_usage";

CREATE TABLE "information_schema.referential_constraints" (
    constraint_catalog TEXT, constraint_schema TEXT, constraint_name TEXT,
    unique_constraint_catalog TEXT, unique_constraint_schema TEXT, unique_constraint_name TEXT,
    match_option TEXT, update_rule TEXT, delete_rule TEXT
);
