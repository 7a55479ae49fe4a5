-- qrt_append_v1 with links, outbox rows and blobs. It decides every verdict, and has that function
-- write the log and the messages. A link of 0 is none. An owner is an index into streams.
CREATE FUNCTION qrt_append_v2(
    format_level integer, max_ahead_ms bigint, max_behind_ms bigint,
    streams bigint[], expected_positions bigint[], expected_checksums bytea[],
    positions bigint[], times bigint[], commit_ids bytea[], checksums bytea[],
    packed_marks bytea[], event_lists bytea[],
    body_owners integer[], numbers bigint[], revisions bigint[], id_hashes bigint[],
    message_ids text[], bodies bytea[],
    mark_owners integer[], mark_keys bigint[],
    links bigint[], outbox_owners integer[], outbox_ids bigint[],
    blob_owners integer[], blob_ids bigint[], blobs bytea[],
    part_owners integer[], part_numbers bigint[], part_blobs bigint[], part_starts integer[],
    part_sizes integer[]
) RETURNS bigint[] LANGUAGE plpgsql VOLATILE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    clock bigint := floor(date_part('epoch', clock_timestamp()) * 1000);
    verdicts bigint[] := ARRAY[]::bigint[];
    incomplete integer;
BEGIN
    PERFORM qrt_begin_write_v1(format_level);
    FOR i IN 1 .. cardinality(streams) LOOP
        verdicts[i] := CASE
            WHEN positions[i] IS NOT NULL OR i = ANY(outbox_owners) THEN
                CASE WHEN pg_try_advisory_xact_lock(streams[i]) THEN 0 ELSE 2 END
            WHEN links[i] = 0 THEN 0
            -- The rest of the link depends on this head, so it must not move before the commit.
            WHEN pg_try_advisory_xact_lock_shared(streams[i]) THEN 0
            ELSE 2
        END;
    END LOOP;
    -- A statement of its own, so that it sees all that was committed before the locks.
    verdicts := ARRAY(
        SELECT CASE
            WHEN asked.verdict <> 0 THEN asked.verdict
            WHEN coalesce(head.position, 0) <> asked.position
                OR coalesce(head.checksum, '') <> asked.checksum THEN 1
            WHEN asked.time > greatest(clock, head.time) + max_ahead_ms
                OR asked.time < clock - max_behind_ms THEN 3
            ELSE 0
        END
        FROM unnest(verdicts, streams, expected_positions, expected_checksums, times)
            WITH ORDINALITY AS asked (verdict, stream, position, checksum, time, owner)
        LEFT JOIN LATERAL (
            SELECT log.position, log.checksum, log.time FROM qrt_log AS log
            WHERE log.stream = asked.stream ORDER BY log.position DESC LIMIT 1
        ) AS head ON true
        ORDER BY asked.owner
    );
    IF cardinality(outbox_ids) > 0 THEN
        -- A row that another transaction is sending or refusing counts as gone.
        FOR incomplete IN
            SELECT DISTINCT wanted.owner FROM unnest(outbox_owners, outbox_ids) AS wanted (owner, id)
            WHERE CASE WHEN verdicts[wanted.owner] = 0 THEN (
                SELECT id FROM qrt_outbox WHERE id = wanted.id FOR UPDATE SKIP LOCKED
            ) IS NULL END
        LOOP
            verdicts[incomplete] := 1;
        END LOOP;
    END IF;
    IF 0 <> ANY(verdicts) THEN
        verdicts := ARRAY(
            SELECT CASE WHEN link = 0 THEN verdict ELSE max(verdict) OVER (PARTITION BY link) END
            FROM unnest(verdicts, links) WITH ORDINALITY AS asked (verdict, link, owner)
            ORDER BY owner
        );
        FOR i IN 1 .. cardinality(streams) LOOP
            IF verdicts[i] <> 0 THEN
                -- No head matches this, so nothing of the append is written.
                expected_positions[i] := -1;
                positions[i] := NULL;
            END IF;
        END LOOP;
    END IF;
    IF cardinality(outbox_ids) > 0 THEN
        DELETE FROM qrt_outbox WHERE id = ANY(ARRAY(
            SELECT wanted.id FROM unnest(outbox_owners, outbox_ids) AS wanted (owner, id)
            WHERE verdicts[wanted.owner] = 0
        ));
    END IF;
    -- Without tolerances the clock is not checked again, which could refuse part of a link.
    PERFORM qrt_append_v1(
        format_level, NULL, NULL, streams, expected_positions, expected_checksums,
        positions, times, commit_ids, checksums, packed_marks, event_lists,
        body_owners, numbers, revisions, id_hashes, message_ids, bodies, mark_owners, mark_keys
    );
    IF blob_ids IS NOT NULL THEN
        INSERT INTO qrt_blobs (id, data)
        SELECT id, data
        FROM (SELECT unnest(blob_owners), unnest(blob_ids), unnest(blobs)) AS blob (owner, id, data)
        WHERE verdicts[owner] = 0;
        INSERT INTO qrt_blob_parts (stream, number, blob, start, size)
        SELECT streams[owner], number, blob, start, size
        FROM unnest(part_owners, part_numbers, part_blobs, part_starts, part_sizes)
            AS part (owner, number, blob, start, size)
        WHERE verdicts[owner] = 0;
    END IF;
    RETURN verdicts || clock;
END $$;
