-- Describes the tables that a mirror chooses, as one JSON document. It calls no function that locks a table.
-- $1 is the publication's name. $2, $3 and $4 are the patterns of tables, exclude_tables and exclude_columns.
WITH RECURSIVE chosen AS (
    SELECT c.oid, nspname, relname
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND NOT relispartition AND nspname !~ '^pg_' AND nspname <> 'information_schema'
        AND EXISTS (
            SELECT FROM json_array_elements($2) p
            WHERE p ->> 0 IN ('*', nspname::text) AND (p ->> 1 = relname::text OR p ->> 1 = '*' AND NOT EXISTS (
                SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')))
        AND NOT EXISTS (
            SELECT FROM json_array_elements($3) p
            WHERE p ->> 0 IN ('*', nspname::text) AND p ->> 1 IN ('*', relname::text))
), tree AS (
    SELECT oid AS root, oid, ARRAY[oid] AS path, '' AS attachment FROM chosen
    UNION ALL
    SELECT root, inhrelid, path || inhrelid, attachment || ' ' || i.xmin::text
    FROM tree JOIN pg_inherits i ON inhparent = tree.oid JOIN pg_class c ON c.oid = inhrelid
    WHERE relispartition AND NOT inhdetachpending
), used_types AS (
    SELECT atttypid AS oid FROM pg_attribute JOIN chosen ON attrelid = chosen.oid WHERE attnum > 0 AND NOT attisdropped
    UNION
    SELECT inner_type FROM used_types JOIN pg_type t USING (oid), LATERAL (
        VALUES (typbasetype), (typelem)
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
        UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
    ) found (inner_type) WHERE inner_type <> 0
)
SELECT json_build_object(
    'user', quote_ident(current_user),
    'publication', (
        SELECT json_build_object(
            'version', p.xmin::text,
            'comment', obj_description(p.oid, 'pg_publication'),
            'has_all_tables', puballtables,
            'has_all_changes', pubinsert AND pubupdate AND pubdelete AND pubtruncate,
            'is_via_root', pubviaroot,
            'schemas', (SELECT coalesce(json_object_agg(pnnspid, oid::int8), '{}') FROM pg_publication_namespace WHERE pnpubid = p.oid),
            'entries', (
                SELECT coalesce(json_object_agg(prrelid, json_build_object(
                    'oid', oid::int8,
                    'name', prrelid::regclass,
                    'has_filter', prqual IS NOT NULL,
                    'columns', (SELECT json_agg(attname) FROM pg_attribute WHERE attrelid = prrelid AND attnum = ANY (prattrs))
                )), '{}') FROM pg_publication_rel WHERE prpubid = p.oid)
        ) FROM pg_publication p WHERE pubname = $1),
    'tables', (
        SELECT coalesce(json_agg(json_build_object(
            'name', ARRAY[nspname, c.relname],
            'quoted_schema', quote_ident(nspname),
            'columns_ever', relnatts,
            'may_use_schema', coalesce(has_schema_privilege(relnamespace, 'USAGE'), true),
            'may_select', coalesce(has_table_privilege(oid, 'SELECT'), true),
            'hides_rows', row_security_active(oid),
            'has_heirs', relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid),
            'columns', (
                SELECT coalesce(json_agg(json_build_object(
                    'number', attnum, 'name', attname, 'type_oid', atttypid::int8, 'typmod', atttypmod,
                    'version', a.xmin::text::int8, 'is_generated', attgenerated <> ''
                ) ORDER BY attnum), '[]') FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
            'relations', relations
        )), '[]')
        FROM chosen JOIN pg_class c USING (oid) JOIN (
            SELECT root AS oid, json_agg(json_build_object(
                'path', path::int8[],
                'name', r.oid::regclass,
                'schema_oid', relnamespace::int8,
                'attachment', attachment || ARRAY(
                    SELECT xmin::text FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = ANY (path)
                        AND refclassid = 'pg_namespace'::regclass ORDER BY objid)::text,
                'toast', nullif(reltoastrelid, 0)::int8,
                'columns', (SELECT coalesce(json_object_agg(attnum, attname), '{}') FROM pg_attribute
                    WHERE attrelid = r.oid AND attnum > 0 AND NOT attisdropped),
                'file', relfilenode::int8,
                'is_partitioned', relkind = 'p',
                'is_logged', relpersistence = 'p' AND relkind <> 'f',
                'other_owner', CASE WHEN NOT pg_has_role(relowner, 'USAGE') THEN relowner::regrole END,
                'is_superusers', (SELECT rolsuper FROM pg_roles WHERE oid = relowner),
                'identity', relreplident,
                'key', (
                    SELECT json_build_object(
                        -- REINDEX CONCURRENTLY replaces an index, and keeps its constraint.
                        'oid', coalesce((SELECT min(k.oid::int8) FROM pg_constraint k
                            WHERE conrelid = r.oid AND conindid = indexrelid AND contype IN ('p', 'u')), indexrelid::int8),
                        'columns', (SELECT json_agg(attname ORDER BY place)
                            FROM unnest(indkey) WITH ORDINALITY own (attnum, place) JOIN pg_attribute USING (attnum)
                            WHERE attrelid = r.oid AND place <= indnkeyatts))
                    FROM pg_index WHERE indrelid = r.oid AND indisvalid AND indimmediate
                        AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END LIMIT 1),
                'earlier', (
                    SELECT coalesce(json_object_agg(attname, array_to_string(attmissingval, '')), '{}')
                    FROM pg_attribute WHERE attrelid = r.oid AND atthasmissing AND NOT attisdropped AND NOT EXISTS (
                        SELECT FROM json_array_elements($4) p WHERE p ->> 0 IN ('*', nspname::text)
                            AND p ->> 1 IN ('*', chosen.relname::text) AND p ->> 2 IN ('*', attname::text)))
            ) ORDER BY path) AS relations
            FROM tree JOIN pg_class r USING (oid) JOIN chosen ON chosen.oid = root GROUP BY root
        ) trees USING (oid)),
    'types', (
        SELECT coalesce(json_object_agg(oid, json_build_object(
            'name', typname,
            'base', nullif(typbasetype, 0)::int8,
            'typmod', typtypmod,
            'element', CASE WHEN typoutput = 'array_out'::regproc AND typbasetype = 0 THEN typelem::int8 END,
            'has_commas', typdelim = ',',
            'relation', typrelid::int8,
            'labels', ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder),
            'versions', ARRAY(
                SELECT e.oid || ':' || e.xmin::text FROM pg_enum e WHERE enumtypid = t.oid
                UNION ALL SELECT string_agg(a.xmin::text, ' ' ORDER BY attnum) FROM pg_attribute a
                    WHERE attrelid = typrelid AND attnum > 0 HAVING count(*) > 0
                ORDER BY 1),
            'inner', ARRAY(
                SELECT atttypid::int8 FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
                UNION SELECT rngsubtype::int8 FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid) ORDER BY 1)
        )), '{}') FROM used_types JOIN pg_type t USING (oid))
)
