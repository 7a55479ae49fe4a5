-- Returns a verdict for each stream (0 accepted, 1 conflict, 2 busy, 3 clock), then the time.
-- A stream with no position is only compared. A link of 0 is none. An owner is an index into
-- streams. A blob with a count of copies is a shared payload. A null array is an empty one.
CREATE FUNCTION qrt_append_v2(
    format_level integer, max_ahead_ms bigint, max_behind_ms bigint,
    streams bigint[], expected_positions bigint[], expected_checksums bytea[],
    positions bigint[], times bigint[], commit_ids bytea[], checksums bytea[],
    packed_marks bytea[], event_lists bytea[],
    links bigint[], outbox_owners integer[], outbox_ids bigint[],
    blob_owners integer[], blob_streams bigint[], firsts bigint[], lasts bigint[],
    blob_ends bytea[], blob_ids bytea[], blob_shares bytea[], blob_data bytea[], counts bigint[],
    body_owners integer[], numbers bigint[], revisions bigint[], bodies bytea[]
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
            WHEN coalesce(links[i], 0) = 0 THEN 0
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
    IF links IS NOT NULL AND 0 <> ANY(verdicts) THEN
        verdicts := ARRAY(
            SELECT CASE WHEN link = 0 THEN verdict ELSE max(verdict) OVER (PARTITION BY link) END
            FROM unnest(verdicts, links) WITH ORDINALITY AS asked (verdict, link, owner)
            ORDER BY owner
        );
    END IF;
    IF cardinality(outbox_ids) > 0 THEN
        DELETE FROM qrt_outbox WHERE id = ANY(ARRAY(
            SELECT wanted.id FROM unnest(outbox_owners, outbox_ids) AS wanted (owner, id)
            WHERE verdicts[wanted.owner] = 0
        ));
    END IF;
    INSERT INTO qrt_log (stream, position, time, commit_id, checksum, marks, events)
    SELECT stream, position, time, commit_id, checksum, marks, events
    FROM (
        SELECT unnest(verdicts), unnest(streams), unnest(positions), unnest(times),
               unnest(commit_ids), unnest(checksums), unnest(packed_marks), unnest(event_lists)
    ) AS added (verdict, stream, position, time, commit_id, checksum, marks, events)
    WHERE verdict = 0 AND position IS NOT NULL;
    IF blob_owners IS NOT NULL THEN
        INSERT INTO qrt_blobs (stream, first, last, ends, ids, shares, data)
        SELECT stream, first, last, ends, ids, shares, data
        FROM (
            SELECT unnest(blob_owners), unnest(blob_streams), unnest(firsts), unnest(lasts),
                   unnest(blob_ends), unnest(blob_ids), unnest(blob_shares), unnest(blob_data)
        ) AS blob (owner, stream, first, last, ends, ids, shares, data)
        WHERE verdicts[owner] = 0;
    END IF;
    IF counts IS NOT NULL THEN
        INSERT INTO qrt_shared (id, copies)
        SELECT id, copies FROM unnest(blob_owners, lasts, counts) AS blob (owner, id, copies)
        WHERE verdicts[owner] = 0 AND copies IS NOT NULL;
    END IF;
    IF body_owners IS NOT NULL THEN
        INSERT INTO qrt_messages (stream, number, revision, data)
        SELECT streams[owner], number, revision, data
        FROM (
            SELECT unnest(body_owners), unnest(numbers), unnest(revisions), unnest(bodies)
        ) AS body (owner, number, revision, data)
        WHERE verdicts[owner] = 0;
    END IF;
    RETURN verdicts || clock;
END $$;


-- The same rules for the commonest commit, one row and its blobs on one stream, at a fraction of
-- the set-up cost. One blob comes as plain values, and several as arrays.
-- It leaves the planner's settings to the session.
CREATE FUNCTION qrt_append_one_v2(
    format_level integer, max_ahead_ms bigint, max_behind_ms bigint,
    target bigint, expected_position bigint, expected_checksum bytea,
    new_position bigint, new_time bigint, new_commit_id bytea, new_checksum bytea,
    packed_marks bytea, new_events bytea,
    only_first bigint, only_last bigint, only_ends bytea, only_ids bytea, only_data bytea,
    firsts bigint[], lasts bigint[], blob_ends bytea[], blob_ids bytea[], blob_data bytea[],
    OUT verdict integer, OUT clock bigint
) LANGUAGE plpgsql VOLATILE SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    is_locked boolean := pg_try_advisory_xact_lock(target);
    head record;
BEGIN
    clock := floor(date_part('epoch', clock_timestamp()) * 1000);
    SELECT (SELECT level FROM qrt_format), last.* INTO head
    FROM (SELECT) AS always LEFT JOIN (
        SELECT log.position, log.checksum, log.time FROM qrt_log AS log
        WHERE log.stream = target ORDER BY log.position DESC LIMIT 1
    ) AS last ON true;
    -- The call costs two more statements, so it is made only if it has something to do.
    IF head.level IS DISTINCT FROM format_level
        OR current_setting('transaction_isolation') <> 'read committed'
        OR current_setting('synchronous_commit') NOT IN ('on', 'remote_apply')
    THEN
        PERFORM qrt_begin_write_v1(format_level);
    END IF;
    verdict := CASE
        WHEN NOT is_locked THEN 2
        WHEN coalesce(head.position, 0) <> expected_position
            OR coalesce(head.checksum, '') <> expected_checksum THEN 1
        WHEN new_time > greatest(clock, head.time) + max_ahead_ms
            OR new_time < clock - max_behind_ms THEN 3
        ELSE 0
    END;
    IF verdict <> 0 THEN
        RETURN;
    END IF;
    INSERT INTO qrt_log (stream, position, time, commit_id, checksum, marks, events)
    VALUES (target, new_position, new_time, new_commit_id, new_checksum, packed_marks, new_events);
    IF only_last IS NOT NULL THEN
        INSERT INTO qrt_blobs (stream, first, last, ends, ids, data)
        VALUES (target, only_first, only_last, only_ends, only_ids, only_data);
    ELSIF lasts IS NOT NULL THEN
        INSERT INTO qrt_blobs (stream, first, last, ends, ids, data)
        SELECT target, unnest(firsts), unnest(lasts), unnest(blob_ends), unnest(blob_ids),
               unnest(blob_data);
    END IF;
END $$;
