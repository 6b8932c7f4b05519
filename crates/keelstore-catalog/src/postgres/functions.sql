-- The transactions that must decide while they hold a table's row. Each runs inside the server
-- from start to end, so a node that stalls holds no lock.
--
-- `migrate.rs` replaces each `_TAG` with this program's own suffix, so this file can change freely.
--
-- Their JSON arguments name bytes by an index into `blobs`. Each gives NULL for a missing table.

CREATE FUNCTION keelstore.add_rejects_TAG(of_table BIGINT, list JSONB, blobs BYTEA[]) RETURNS VOID
LANGUAGE sql SET enable_nestloop = off AS $$
    INSERT INTO keelstore.rejects (table_id, at, record)
    SELECT of_table, (reject->>'at')::BIGINT, blob
    FROM jsonb_array_elements(list) reject
    -- A subscript would walk the array from its start, for each of up to a million.
    JOIN unnest(blobs) WITH ORDINALITY AS each (blob, n) ON n = (reject->>'record')::BIGINT
    ORDER BY n
$$;

-- A key holds for its table, and for whichever table takes over the name that it was used under.
-- Format 1 keeps no names.
CREATE FUNCTION keelstore.known_key_TAG(
    of_table BIGINT, by_name TEXT, sent_key TEXT, sent_request TEXT
) RETURNS JSONB LANGUAGE plpgsql AS $$
DECLARE
    first RECORD;
BEGIN
    IF (SELECT format_version FROM keelstore.root) = 1 THEN
        SELECT request, receipt INTO first
        FROM keelstore.idempotency_keys WHERE table_id = of_table AND key = sent_key;
    ELSE
        SELECT request, receipt INTO first FROM (
            SELECT * FROM keelstore.idempotency_keys WHERE table_id = of_table AND key = sent_key
            UNION ALL
            SELECT * FROM keelstore.idempotency_keys WHERE name = by_name AND key = sent_key
        ) uses ORDER BY request <> sent_request, table_id <> of_table, table_id LIMIT 1;
    END IF;
    RETURN CASE
        WHEN first.request = coalesce(sent_request, first.request)
            THEN jsonb_build_object('repeated', first.receipt)
        WHEN first.request IS NOT NULL THEN '"key_reused"'
    END;
END
$$;

-- Detaches the keys from a name, because a new table has none of the rows that they stand for.
CREATE FUNCTION keelstore.free_name_TAG(freed TEXT) RETURNS TEXT LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT format_version FROM keelstore.root) > 1 THEN
        UPDATE keelstore.idempotency_keys SET name = NULL WHERE name = freed;
    END IF;
    RETURN freed;
END
$$;

-- Gives whether the conditions of a replication's commit held.
CREATE FUNCTION keelstore.stage_TAG(append JSONB, blobs BYTEA[]) RETURNS BOOLEAN
LANGUAGE plpgsql AS $$
DECLARE
    own BIGINT = append->>'replication';
BEGIN
    PERFORM FROM keelstore.replications
    WHERE id = own
        AND generation = (append->>'generation')::BIGINT
        AND sequence = (append->>'sequence')::BIGINT
    FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF append->>'split' IS NULL THEN
        DELETE FROM keelstore.staged WHERE replication_id = own;
        DELETE FROM keelstore.carried_files WHERE replication_id = own
            AND list = ANY (ARRAY(SELECT jsonb_array_elements_text(append->'lists'->'ended')));
        INSERT INTO keelstore.carried_files
        SELECT own, list, path, length
        FROM jsonb_to_recordset(append->'lists'->'grown') AS grown (list TEXT, length BIGINT, paths TEXT[]),
            unnest(paths) AS path
        ON CONFLICT DO NOTHING;
        UPDATE keelstore.replications
        SET sequence = sequence + 1, cursor = blobs[(append->>'cursor')::INT], splits = 0
        WHERE id = own;
        RETURN true;
    END IF;
    INSERT INTO keelstore.staged
    VALUES (own, (append->>'split')::BIGINT, blobs[(append->>'staged')::INT])
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE keelstore.replications SET splits = splits + 1 WHERE id = own;
    RETURN true;
END
$$;

CREATE FUNCTION keelstore.commit_TAG(
    of_table BIGINT, by_writer BIGINT, nth BIGINT, clock BIGINT, alters BOOLEAN, appends JSONB,
    blobs BYTEA[], not_before BIGINT DEFAULT NULL
) RETURNS JSONB LANGUAGE plpgsql AS $$
DECLARE
    before keelstore.tables;
    head keelstore.tables;
    last keelstore.writers;
    append JSONB;
    receipt JSONB;
    outcome JSONB;
    outcomes JSONB[] = '{}';
    entries JSONB[] = '{}';
    result JSONB;
    is_past_format_1 BOOLEAN = (SELECT format_version > 1 FROM keelstore.root);
    has_refused BOOLEAN = FALSE;
    room BIGINT;    -- the table's headroom; NULL in format 1
BEGIN
    -- In the order in which a change of definitions takes them.
    IF alters THEN
        PERFORM FROM keelstore.root FOR UPDATE;
    END IF;
    SELECT * INTO before FROM keelstore.tables WHERE id = of_table FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    SELECT * INTO last FROM keelstore.writers WHERE table_id = of_table AND writer = by_writer;
    IF last.sequence = nth THEN
        RETURN last.answer;
    ELSIF last.sequence > nth THEN
        RETURN '"overtaken"';
    END IF;

    head = before;
    before.committed_at = greatest(before.committed_at, not_before);
    IF is_past_format_1 THEN
        room = before.headroom;
    END IF;
    FOR append IN SELECT jsonb_array_elements(appends) LOOP
        outcome = NULL;
        IF append->>'key' IS NOT NULL THEN
            outcome = keelstore.known_key_TAG(
                of_table, append->>'name', append->>'key', append->>'request');
        END IF;
        IF outcome IS NOT NULL THEN
            NULL;
        ELSIF (append->>'revision')::BIGINT <> head.revision OR append->>'name' <> head.name THEN
            outcome = '"outdated"';
        ELSIF (append->>'epoch')::BIGINT + 1 < head.epoch THEN
            outcome = '"stalled"';
        ELSIF coalesce((append->>'checked_at')::BIGINT <> head.position,
            (append->>'growth')::BIGINT > room) OR has_refused AND append->>'checked_at' IS NOT NULL THEN
            outcome = '"unproven"';
        ELSIF append->>'replication' IS NOT NULL THEN
            IF NOT keelstore.stage_TAG(append, blobs) THEN
                outcome = '"fenced"';
            END IF;
        ELSIF append->>'source' IS NOT NULL THEN
            UPDATE keelstore.sources
            SET sequence = sequence + 1, cursor = blobs[(append->>'cursor')::INT]
            WHERE id = (append->>'source')::BIGINT
                AND generation = (append->>'generation')::BIGINT
                AND sequence + 1 = (append->>'sequence')::BIGINT;
            IF NOT FOUND THEN
                outcome = '"fenced"';
            ELSIF append->>'finished' IS NOT NULL THEN
                INSERT INTO keelstore.source_files
                VALUES ((append->>'source')::BIGINT, append->>'finished', (append->>'files')::BIGINT);
            END IF;
        END IF;

        has_refused = has_refused OR outcome IS NOT NULL;
        IF outcome IS NULL THEN
            head.position = head.position + jsonb_array_length(append->'entries');
            entries = entries || ARRAY(SELECT jsonb_array_elements(append->'entries'));
            receipt = jsonb_build_object('position', head.position, 'rows', append->'rows',
                'rejected', jsonb_array_length(append->'rejects'));
            outcome = jsonb_build_object('applied', receipt);
            IF append->>'key' IS NOT NULL AND is_past_format_1 THEN
                INSERT INTO keelstore.idempotency_keys VALUES (
                    of_table, append->>'key', clock, head.writes, append->>'request', receipt, head.name);
            ELSIF append->>'key' IS NOT NULL THEN
                INSERT INTO keelstore.idempotency_keys
                VALUES (of_table, append->>'key', clock, head.writes, append->>'request', receipt);
            END IF;
            IF jsonb_array_length(append->'rejects') > 0 THEN
                PERFORM keelstore.add_rejects_TAG(of_table, append->'rejects', blobs);
            END IF;
            IF append->>'schema' IS NOT NULL THEN
                head.revision = append->>'next_revision';
                UPDATE keelstore.tables SET schema = blobs[(append->>'schema')::INT]
                WHERE id = of_table;
                UPDATE keelstore.root SET revision = revision + 1;
            END IF;
            IF is_past_format_1 THEN
                room = CASE WHEN (append->>'voids_headroom')::BOOLEAN THEN 0 ELSE greatest(0,
                    coalesce((append->>'headroom')::BIGINT, room) - (append->>'growth')::BIGINT) END;
            END IF;
            head.writes = head.writes + 1;
        END IF;
        outcomes = outcomes || outcome;
    END LOOP;

    IF head.position > before.position THEN
        head.entry_id = entries[cardinality(entries)]->>'id';
        head.committed_at = greatest(clock, before.committed_at);
        INSERT INTO keelstore.log
        SELECT of_table, before.position + n,
            coalesce((entries[n - 1]->>'id')::BIGINT, before.entry_id),
            head.committed_at, n = cardinality(entries), (entry->>'bytes')::BIGINT,
            blobs[(entry->>'record')::INT], blobs[(entry->>'payload')::INT]
        FROM unnest(entries) WITH ORDINALITY AS each (entry, n);
    END IF;
    IF is_past_format_1 THEN
        UPDATE keelstore.tables
        SET (revision, position, entry_id, committed_at, writes, headroom) =
            (head.revision, head.position, head.entry_id, head.committed_at, head.writes, room)
        WHERE id = of_table;
    ELSE
        UPDATE keelstore.tables
        SET (revision, position, entry_id, committed_at, writes) =
            (head.revision, head.position, head.entry_id, head.committed_at, head.writes)
        WHERE id = of_table;
    END IF;

    result = jsonb_build_object('committed', jsonb_build_object(
        'outcomes', to_jsonb(outcomes), 'epoch', head.epoch, 'position', before.position,
        'entry_id', before.entry_id, 'committed_at', before.committed_at));
    INSERT INTO keelstore.writers VALUES (of_table, by_writer, nth, result)
    ON CONFLICT (table_id, writer) DO UPDATE SET sequence = nth, answer = result;
    RETURN result;
END
$$;

-- Format 1 has no table of objects.
CREATE FUNCTION keelstore.objects_TAG() RETURNS TABLE (name TEXT, record BYTEA)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT format_version FROM keelstore.root) > 1 THEN
        RETURN QUERY SELECT each.name, each.record FROM keelstore.objects each;
    END IF;
END $$;

-- Nor has it one of shardings.
CREATE FUNCTION keelstore.shardings_TAG(only_of BIGINT) RETURNS TABLE (table_id BIGINT, record BYTEA)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT format_version FROM keelstore.root) > 1 THEN
        RETURN QUERY SELECT each.table_id, each.record FROM keelstore.shardings each
        WHERE only_of IS NULL OR each.table_id = only_of;
    END IF;
END $$;

-- Nor one of mirrors.
CREATE FUNCTION keelstore.mirrors_TAG() RETURNS TABLE (id BIGINT, record BYTEA)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT format_version FROM keelstore.root) > 1 THEN
        RETURN QUERY SELECT each.id, each.record FROM keelstore.mirrors each;
    END IF;
END $$;

-- Writes a mirror's progress, whose conditions the caller has checked.
CREATE FUNCTION keelstore.advance_mirror_TAG(mirror JSONB, blobs BYTEA[]) RETURNS VOID
LANGUAGE plpgsql AS $$
DECLARE
    own BIGINT = mirror->>'id';
    one RECORD;
BEGIN
    UPDATE keelstore.mirrors SET sequence = sequence + 1, cursor = blobs[(mirror->>'cursor')::INT]
    WHERE id = own;
    FOR one IN SELECT * FROM jsonb_to_recordset(mirror->'tables') AS each (schema_name TEXT, name TEXT, record INT) LOOP
        DELETE FROM keelstore.mirrored_tables
        WHERE (mirror_id, schema_name, name) = (own, one.schema_name, one.name);
        INSERT INTO keelstore.mirrored_tables
        SELECT own, one.schema_name, one.name, blobs[one.record] WHERE one.record IS NOT NULL;
    END LOOP;
END
$$;

-- Writes one change of definitions, which the caller has checked.
CREATE FUNCTION keelstore.change_TAG(step JSONB, blobs BYTEA[]) RETURNS VOID
LANGUAGE plpgsql AS $$
DECLARE
    own TEXT = step->>'name';
    envelope BYTEA = blobs[(step->>'record')::INT];
BEGIN
    CASE step->>'kind'
    WHEN 'rename_table' THEN
        UPDATE keelstore.tables SET name = own WHERE id = (step->>'table')::BIGINT;
        IF (step->>'is_new')::BOOLEAN THEN
            PERFORM keelstore.free_name_TAG(own);
        END IF;
    WHEN 'drop_table' THEN
        DELETE FROM keelstore.tables WHERE id = (step->>'table')::BIGINT;
    WHEN 'set_view' THEN
        DELETE FROM keelstore.views WHERE name = own;
        INSERT INTO keelstore.views SELECT own, envelope WHERE envelope IS NOT NULL;
    WHEN 'set_object' THEN
        DELETE FROM keelstore.objects WHERE kind = step->>'of' AND name = own;
        INSERT INTO keelstore.objects SELECT step->>'of', own, envelope WHERE envelope IS NOT NULL;
    WHEN 'set_user' THEN
        DELETE FROM keelstore.users WHERE name = own;
        INSERT INTO keelstore.users SELECT own, envelope WHERE envelope IS NOT NULL;
    WHEN 'create_source' THEN
        WITH allocated AS (UPDATE keelstore.root SET last_id = last_id + 1 RETURNING last_id)
        INSERT INTO keelstore.sources
        SELECT last_id, own, (step->>'table')::BIGINT, 0, envelope, (step->>'sequence')::BIGINT,
            blobs[(step->>'cursor')::INT]
        FROM allocated;
    WHEN 'alter_source' THEN
        UPDATE keelstore.sources SET record = envelope, generation = generation + 1 WHERE name = own;
    WHEN 'rewind_source' THEN
        UPDATE keelstore.sources SET record = envelope, generation = generation + 1,
            sequence = (step->>'sequence')::BIGINT, cursor = blobs[(step->>'cursor')::INT]
        WHERE id = (step->>'id')::BIGINT;
        DELETE FROM keelstore.source_files
        WHERE source_id = (step->>'id')::BIGINT AND length > (step->>'files')::BIGINT;
    WHEN 'drop_source' THEN
        DELETE FROM keelstore.sources WHERE name = own;
    WHEN 'set_mirror' THEN
        INSERT INTO keelstore.mirrors
        VALUES ((step->>'id')::BIGINT, (step->>'generation')::BIGINT, envelope, 0, blobs[(step->>'cursor')::INT])
        ON CONFLICT (id) DO UPDATE SET generation = excluded.generation, record = envelope;
    WHEN 'drop_mirror' THEN
        DELETE FROM keelstore.mirrors WHERE id = (step->>'id')::BIGINT;
    END CASE;
END
$$;

-- Applies all the commits and steps, or none. Gives NULL if there are steps, and the definitions
-- are no longer at the revision that they were checked against.
CREATE FUNCTION keelstore.transact_TAG(
    checked BIGINT, alters BOOLEAN, commits JSONB, steps JSONB, mirror JSONB, blobs BYTEA[]
) RETURNS JSONB LANGUAGE plpgsql AS $$
DECLARE
    one JSONB;
    result JSONB;
    results JSONB[] = '{}';
    latest BIGINT;
BEGIN
    IF alters OR checked IS NOT NULL THEN
        PERFORM FROM keelstore.root WHERE revision = coalesce(checked, revision) FOR UPDATE;
        IF NOT FOUND THEN
            RETURN NULL;
        END IF;
    ELSE
        -- Before any table, as an upgrade of the format locks them in this order.
        PERFORM FROM keelstore.root;
    END IF;
    IF mirror IS NOT NULL THEN
        PERFORM FROM keelstore.mirrors
        WHERE id = (mirror->>'id')::BIGINT
            AND generation = (mirror->>'generation')::BIGINT
            AND sequence + 1 = (mirror->>'sequence')::BIGINT
        FOR NO KEY UPDATE;
        IF NOT FOUND THEN
            RETURN '"mirror_changed"';
        END IF;
    END IF;
    -- In the order of their ids, so that two transactions cannot wait for each other.
    PERFORM FROM keelstore.tables WHERE id = ANY (ARRAY(
        SELECT (each->>'table')::BIGINT FROM jsonb_array_elements(commits || steps) each
    )) ORDER BY id FOR NO KEY UPDATE;
    -- All the commits get the same time, so that a read of the past sees all of them or none.
    SELECT max(committed_at) INTO latest FROM keelstore.tables
    WHERE id = ANY (ARRAY(SELECT (each->>'table')::BIGINT FROM jsonb_array_elements(commits) each));
    BEGIN
        FOR one IN SELECT jsonb_array_elements(commits) LOOP
            result = keelstore.commit_TAG((one->>'table')::BIGINT, (one->>'writer')::BIGINT,
                (one->>'sequence')::BIGINT, (one->>'clock')::BIGINT, false, one->'appends', blobs, latest);
            IF result->'committed' IS NULL OR EXISTS (
                SELECT FROM jsonb_array_elements(result->'committed'->'outcomes') outcome
                WHERE outcome->'applied' IS NULL
            ) THEN
                RAISE raise_exception;
            END IF;
            results = results || result;
        END LOOP;
    EXCEPTION WHEN raise_exception THEN
        INSERT INTO keelstore.writers
        SELECT (one->>'table')::BIGINT, (one->>'writer')::BIGINT, (one->>'sequence')::BIGINT, result
        WHERE result->'committed' IS NOT NULL
        ON CONFLICT (table_id, writer)
        DO UPDATE SET sequence = excluded.sequence, answer = excluded.answer;
        RETURN jsonb_build_object('refused', jsonb_build_array(one->'table', result));
    END;
    IF mirror IS NOT NULL THEN
        PERFORM keelstore.advance_mirror_TAG(mirror, blobs);
    END IF;
    FOR one IN SELECT jsonb_array_elements(steps) LOOP
        PERFORM keelstore.change_TAG(one, blobs);
    END LOOP;
    UPDATE keelstore.root SET revision = revision + 1 WHERE checked IS NOT NULL;
    RETURN jsonb_build_object('committed', to_jsonb(results));
END
$$;

CREATE FUNCTION keelstore.publish_TAG(
    of_table BIGINT, of_shard BIGINT, nth BIGINT, reached BIGINT, envelope BYTEA,
    oldest_epoch BIGINT, rejected JSONB, blobs BYTEA[]
) RETURNS JSONB LANGUAGE plpgsql AS $$
DECLARE
    head keelstore.tables;
    last keelstore.checkpoints;
BEGIN
    SELECT * INTO head FROM keelstore.tables WHERE id = of_table FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    SELECT * INTO last FROM keelstore.checkpoints WHERE table_id = of_table AND shard = of_shard;
    -- Only the bodies are compared, as the write version may have risen since a first attempt.
    IF substring(last.record FROM 17 FOR length(last.record) - 24)
        = substring(envelope FROM 17 FOR length(envelope) - 24) THEN
        RETURN jsonb_build_object('flushed', head.flushed);
    -- A table that has all its checkpoints takes no first one: it would be that of a shard that is gone.
    ELSIF coalesce(last.sequence, 0) + 1 <> nth OR nth = 1
        AND (SELECT count(*) FROM keelstore.checkpoints WHERE table_id = of_table) >= head.shards THEN
        RETURN '"overtaken"';
    ELSIF oldest_epoch + 1 < head.epoch THEN
        RETURN '"stalled"';
    END IF;

    INSERT INTO keelstore.checkpoints VALUES (of_table, of_shard, nth, reached, envelope)
    ON CONFLICT (table_id, shard) DO UPDATE
    SET sequence = nth, position = reached, record = envelope;
    PERFORM keelstore.add_rejects_TAG(of_table, rejected, blobs);
    SELECT CASE WHEN count(*) = head.shards THEN min(position) ELSE 0 END INTO head.flushed
    FROM keelstore.checkpoints WHERE table_id = of_table;
    UPDATE keelstore.tables SET checkpoints = checkpoints + 1, flushed = head.flushed
    WHERE id = of_table;
    RETURN jsonb_build_object('flushed', head.flushed);
END
$$;

-- Replaces a table's sharding. Returns NULL if the definitions are no longer at the `checked` revision.
CREATE FUNCTION keelstore.reshard_TAG(
    checked BIGINT, of_table BIGINT, sharding BYTEA, kept BIGINT[], oldest_epoch BIGINT,
    unchanged_shards BIGINT[], unchanged_sequences BIGINT[],
    new_shards BIGINT[], new_sequences BIGINT[], new_positions BIGINT[], new_records BYTEA[]
) RETURNS JSONB LANGUAGE plpgsql AS $$
DECLARE
    head keelstore.tables;
BEGIN
    PERFORM FROM keelstore.root WHERE revision = checked FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    SELECT * INTO head FROM keelstore.tables WHERE id = of_table FOR NO KEY UPDATE;
    IF EXISTS (
        SELECT FROM unnest(unchanged_shards, unchanged_sequences) was (shard, sequence)
        LEFT JOIN keelstore.checkpoints now ON now.table_id = of_table AND now.shard = was.shard
        WHERE coalesce(now.sequence, 0) <> was.sequence
    ) THEN
        RETURN '"overtaken"';
    ELSIF oldest_epoch + 1 < head.epoch THEN
        RETURN '"stalled"';
    END IF;

    UPDATE keelstore.root SET revision = revision + 1;
    INSERT INTO keelstore.shardings VALUES (of_table, sharding)
    ON CONFLICT (table_id) DO UPDATE SET record = sharding;
    DELETE FROM keelstore.checkpoints WHERE table_id = of_table AND shard <> ALL (kept);
    INSERT INTO keelstore.checkpoints
    SELECT of_table, * FROM unnest(new_shards, new_sequences, new_positions, new_records)
    ON CONFLICT (table_id, shard) DO UPDATE
    SET sequence = excluded.sequence, position = excluded.position, record = excluded.record;
    SELECT CASE WHEN count(*) = cardinality(kept) THEN min(position) ELSE 0 END INTO head.flushed
    FROM keelstore.checkpoints WHERE table_id = of_table;
    UPDATE keelstore.tables
    SET shards = cardinality(kept), checkpoints = checkpoints + 1, flushed = head.flushed
    WHERE id = of_table;
    RETURN jsonb_build_object('flushed', head.flushed);
END
$$;

-- Returns a row with the number of a history's oldest piece and no record, and then the wanted pieces.
CREATE FUNCTION keelstore.history_TAG(of_table BIGINT, after BIGINT, only_bases BOOLEAN)
RETURNS TABLE (number BIGINT, record BYTEA) LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT format_version FROM keelstore.root) > 1 THEN
        RETURN QUERY SELECT coalesce(min(each.number), 0), NULL::BYTEA FROM keelstore.history each
        WHERE table_id = of_table;
        RETURN QUERY SELECT each.number, each.record FROM keelstore.history each
        WHERE table_id = of_table AND each.number > after AND is_base >= only_bases;
    END IF;
END $$;

CREATE FUNCTION keelstore.change_history_TAG(
    of_table BIGINT, expected BIGINT, unchanged_shards BIGINT[], unchanged_sequences BIGINT[],
    new_epoch BIGINT, piece BYTEA, adds_a_base BOOLEAN, remove_before BIGINT, trim_through BIGINT
) RETURNS JSONB LANGUAGE plpgsql AS $$
DECLARE
    head keelstore.tables;
    last BIGINT;
BEGIN
    SELECT * INTO head FROM keelstore.tables WHERE id = of_table FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    SELECT coalesce(max(number), 0) INTO last FROM keelstore.history WHERE table_id = of_table;
    IF last <> expected OR EXISTS (
        SELECT FROM unnest(unchanged_shards, unchanged_sequences) was (shard, sequence)
        LEFT JOIN keelstore.checkpoints now ON now.table_id = of_table AND now.shard = was.shard
        WHERE coalesce(now.sequence, 0) <> was.sequence
    ) THEN
        RETURN '"overtaken"';
    ELSIF new_epoch + 1 < head.epoch THEN
        RETURN '"stalled"';
    END IF;
    IF piece IS NOT NULL THEN
        last = last + 1;
        INSERT INTO keelstore.history VALUES (of_table, last, adds_a_base, piece);
    END IF;
    DELETE FROM keelstore.history WHERE table_id = of_table AND number < least(remove_before, last);
    DELETE FROM keelstore.log WHERE table_id = of_table AND position <= least(head.flushed, trim_through);
    RETURN '"done"';
END
$$;
