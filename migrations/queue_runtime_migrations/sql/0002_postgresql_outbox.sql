-- Rows live for milliseconds, so vacuum by their count. Truncating the file would block senders.
ALTER TABLE qrt_outbox ALTER body SET STORAGE EXTERNAL, SET (
    toast_tuple_target = 8160, vacuum_truncate = off, toast.vacuum_truncate = off,
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000
);


-- Finds waiting rows without passing over the dead rows that earlier calls have passed.
-- The caller hands back the first four results of its last call, or nulls to search everything.
-- They say: in this snapshot, only these queues had rows, and none below these ids.
-- The function is STABLE, so that all its statements see the snapshot that it returns.
CREATE FUNCTION qrt_poll_outbox_v2(
    INOUT origin text, INOUT snapshot text, INOUT queues text[], INOUT first_ids bigint[],
    held_back text[], max_rows integer, OUT ids bigint[], OUT sizes bigint[]
) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    earlier txid_snapshot := snapshot;
    present txid_snapshot := txid_current_snapshot();
    -- Transaction ids compare only within one server and one table. A restore builds the index
    -- after it has loaded the rows, so this changes when they are all there.
    present_origin text := date_part('epoch', pg_postmaster_start_time()) || ' '
        || pg_relation_filenode(to_regclass('qrt_outbox_by_transaction'));
    share integer;
BEGIN
    IF (origin = present_origin AND txid_snapshot_xmax(earlier) <= txid_snapshot_xmax(present))
        IS NOT TRUE
    THEN
        WITH RECURSIVE firsts AS (
            (SELECT queue, id FROM qrt_outbox ORDER BY queue, id LIMIT 1)
            UNION ALL
            SELECT next.queue, next.id FROM firsts, LATERAL (
                SELECT queue, id FROM qrt_outbox WHERE queue > firsts.queue
                ORDER BY queue, id LIMIT 1
            ) AS next
        )
        SELECT array_agg(queue), array_agg(id) INTO queues, first_ids FROM firsts;
    ELSIF queues IS NOT NULL OR snapshot <> present::text THEN
        -- OFFSET 0 keeps each subquery apart, so that it uses the index made for it.
        SELECT array_agg(lowest.queue), array_agg(first.id) INTO queues, first_ids
        FROM (
            SELECT queue, min(id) AS id FROM (
                SELECT * FROM unnest(queues, first_ids) AS known (queue, id)
                UNION ALL (
                    SELECT queue, id FROM qrt_outbox
                    WHERE transaction_id >= txid_snapshot_xmax(earlier)
                        AND transaction_id < txid_snapshot_xmax(present)
                    OFFSET 0
                )
                UNION ALL
                SELECT late.* FROM txid_snapshot_xip(earlier) AS was_open, LATERAL (
                    SELECT queue, id FROM qrt_outbox
                    WHERE transaction_id = was_open AND txid_visible_in_snapshot(was_open, present)
                    OFFSET 0
                ) AS late
            ) AS candidate GROUP BY queue
        ) AS lowest, LATERAL (
            -- With `queue =`, the planner could walk the primary key through other queues' rows.
            SELECT id FROM qrt_outbox
            WHERE queue = ANY(ARRAY[lowest.queue]) AND id >= lowest.id
            ORDER BY queue, id LIMIT 1
        ) AS first;
    END IF;
    origin := present_origin;
    snapshot := present;
    IF queues IS NULL OR queues <@ held_back THEN
        RETURN;
    END IF;
    SELECT ceil(max_rows::numeric / count(*)) INTO share
    FROM unnest(queues) AS queue WHERE queue <> ALL(held_back);
    SELECT array_agg(waiting.id), array_agg(waiting.size) INTO ids, sizes
    FROM unnest(queues, first_ids) AS first (queue, id), LATERAL (
        SELECT id, size FROM qrt_outbox
        WHERE queue = ANY(ARRAY[first.queue]) AND id >= first.id
        ORDER BY queue, id LIMIT share
    ) AS waiting
    WHERE first.queue <> ALL(held_back);
END $$;
