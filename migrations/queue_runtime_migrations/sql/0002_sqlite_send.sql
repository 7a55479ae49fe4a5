-- Inserting into this view sends a message. It never has rows.
CREATE VIEW qrt_send (
    queue, body, session_id, message_id, properties, correlation_id, content_type, subject,
    reply_to, ttl, delay, scheduled_for
) AS SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL WHERE 0;


-- Every program that opens the file parses this, so it keeps to old syntax. That is why the
-- errors are constants, which cannot name the queue.
CREATE TRIGGER qrt_send_insert INSTEAD OF INSERT ON qrt_send
BEGIN
    SELECT CASE
        WHEN length(CAST('a' AS BLOB)) <> 1 THEN
            RAISE(ABORT, 'qrt_send: the database must be in UTF-8')
        WHEN NOT EXISTS (SELECT 1 FROM qrt_queues WHERE name = NEW.queue) AND (
            SELECT name IS NULL OR length(name) > 260
                OR name NOT GLOB '[A-Za-z0-9_-]*' OR name GLOB '*[^A-Za-z0-9_./-]*'
            FROM (
                SELECT CASE WHEN NEW.queue GLOB 'topic:*' THEN substr(NEW.queue, 7) ELSE NEW.queue END
                    AS name
            )
        ) THEN
            RAISE(ABORT, 'qrt_send: that is not a queue name: use up to 260 letters, digits, "_", "-", "." and "/"')
        WHEN typeof(NEW.body) NOT IN ('text', 'blob') THEN
            RAISE(ABORT, 'qrt_send: body must be text or a blob, and not null')
        WHEN 'blob' IN (
            typeof(NEW.message_id), typeof(NEW.session_id), typeof(NEW.correlation_id),
            typeof(NEW.content_type), typeof(NEW.subject), typeof(NEW.reply_to)
        ) OR instr(CAST(
            coalesce(NEW.message_id, '') || coalesce(NEW.session_id, '')
            || coalesce(NEW.correlation_id, '') || coalesce(NEW.content_type, '')
            || coalesce(NEW.subject, '') || coalesce(NEW.reply_to, '') AS BLOB
        ), x'00') THEN
            RAISE(ABORT, 'qrt_send: ids, content_type, subject and reply_to must be text without a NUL character')
        WHEN NEW.message_id = '' THEN
            RAISE(ABORT, 'qrt_send: message_id must not be empty')
        WHEN length(NEW.message_id) > 128 THEN
            RAISE(ABORT, 'qrt_send: message_id has more than 128 characters')
        WHEN length(NEW.session_id) > 128 THEN
            RAISE(ABORT, 'qrt_send: session_id has more than 128 characters')
        WHEN length(NEW.correlation_id) > 128 THEN
            RAISE(ABORT, 'qrt_send: correlation_id has more than 128 characters')
        WHEN length(NEW.content_type) > 1024 THEN
            RAISE(ABORT, 'qrt_send: content_type has more than 1,024 characters')
        WHEN length(NEW.subject) > 1024 THEN
            RAISE(ABORT, 'qrt_send: subject has more than 1,024 characters')
        WHEN length(NEW.reply_to) > 1024 THEN
            RAISE(ABORT, 'qrt_send: reply_to has more than 1,024 characters')
        -- Text compares as greater than any number, so it fails these too.
        WHEN NEW.ttl NOT BETWEEN 0.001 AND 3153600000 THEN
            RAISE(ABORT, 'qrt_send: ttl must be from 1 millisecond to 100 years, as a number of seconds')
        WHEN NEW.delay NOT BETWEEN 0 AND 3153600000 THEN
            RAISE(ABORT, 'qrt_send: delay must be from 0 to 100 years, as a number of seconds')
        WHEN NEW.delay IS NOT NULL AND NEW.scheduled_for IS NOT NULL THEN
            RAISE(ABORT, 'qrt_send: give delay or scheduled_for, not both')
        WHEN NEW.scheduled_for IS NOT NULL AND NOT coalesce(
            NEW.scheduled_for GLOB '[0-9][0-9][0-9][0-9]-*'
            AND julianday(NEW.scheduled_for) <= julianday('now') + 36500, 0
        ) THEN
            RAISE(ABORT, 'qrt_send: scheduled_for must be a time at most 100 years ahead, as ISO 8601 text')
        WHEN NEW.properties IS NULL THEN NULL
        WHEN typeof(NEW.properties) <> 'text' OR NOT json_valid(NEW.properties) THEN
            RAISE(ABORT, 'qrt_send: properties must be a JSON object')
        WHEN json_type(NEW.properties) <> 'object' THEN
            RAISE(ABORT, 'qrt_send: properties must be a JSON object')
        WHEN (SELECT count(*) > 1000 OR max(length(key)) > 1024 FROM json_each(NEW.properties)) THEN
            RAISE(ABORT, 'qrt_send: the limit is 1,000 properties, with names of 1,024 characters')
    END;

    SELECT RAISE(ABORT, 'qrt_send: a property must be a string, a 64-bit number, a boolean, null, or an object with a "type" of bytes, uuid, datetime or float and a valid string "value"')
    FROM (
        SELECT type, value,
            CASE type WHEN 'object' THEN json_extract(value, '$.type') END AS tag,
            CASE type WHEN 'object' THEN json_extract(value, '$.value') END AS spelled
        FROM json_each(NEW.properties)
    )
    WHERE NOT coalesce(CASE type
        WHEN 'array' THEN 0
        WHEN 'integer' THEN typeof(value) = 'integer'
        WHEN 'object' THEN typeof(spelled) = 'text' AND CASE tag
            WHEN 'bytes' THEN length(spelled) % 4 = 0 AND spelled NOT GLOB '*==='
                AND rtrim(spelled, '=') NOT GLOB '*[^A-Za-z0-9+/]*'
            WHEN 'uuid' THEN length(replace(spelled, '-', '')) = 32
                AND spelled NOT GLOB '*[^0-9A-Fa-f-]*'
            WHEN 'datetime' THEN julianday(spelled) IS NOT NULL
                AND spelled GLOB '????-??-??[T ]*[Z+-]*'
            WHEN 'float' THEN lower(ltrim(spelled, '+-')) IN ('nan', 'inf', 'infinity')
                OR (spelled GLOB '*[0-9]*' AND spelled NOT GLOB '*[^0-9eE.+-]*')
        END
        ELSE 1
    END, 0);

    INSERT INTO qrt_outbox (
        queue, created_at, size, ttl_ms, delay_ms, scheduled_for, message_id, session_id,
        correlation_id, content_type, subject, reply_to, properties, body
    )
    SELECT
        CASE
            WHEN target.name IS NULL AND NEW.queue GLOB 'topic:*' THEN
                RAISE(ABORT, 'qrt_send: there is no topic of that name')
            WHEN target.name IS NULL THEN
                RAISE(ABORT, 'qrt_send: there is no queue of that name, and no topic')
            WHEN json_extract(CAST(target.settings AS TEXT), '$.topic') <> '' THEN
                RAISE(ABORT, 'qrt_send: that is a subscription: send to its topic')
            WHEN NOT json_extract(CAST(target.settings AS TEXT), '$.send_enabled') THEN
                RAISE(ABORT, 'qrt_send: sending to this queue or topic is turned off')
            WHEN NEW.session_id IS NULL
                AND json_extract(CAST(target.settings AS TEXT), '$.sessions') THEN
                RAISE(ABORT, 'qrt_send: this queue has sessions, so each message needs a session_id')
            WHEN length(CAST(NEW.body AS BLOB)) + (
                SELECT total(length(CAST(key AS BLOB)) + CASE
                    WHEN type = 'text' THEN length(CAST(value AS BLOB))
                    WHEN type <> 'object' THEN 8
                    WHEN json_extract(value, '$.type') <> 'bytes' THEN 8
                    ELSE length(rtrim(json_extract(value, '$.value'), '=')) * 3 / 4
                END) FROM json_each(NEW.properties)
            ) > json_extract(CAST(target.settings AS TEXT), '$.max_message_bytes') THEN
                RAISE(ABORT, 'qrt_send: the message is larger than the max_message_bytes of the queue or topic')
            ELSE target.name
        END,
        round((julianday('now') - 2440587.5) * 86400000),
        length(CAST(NEW.body AS BLOB)) + coalesce(length(CAST(NEW.properties AS BLOB)), 0),
        round(NEW.ttl * 1000), round(NEW.delay * 1000),
        round((julianday(NEW.scheduled_for) - 2440587.5) * 86400000),
        coalesce(NEW.message_id, lower(hex(randomblob(16)))), NEW.session_id,
        NEW.correlation_id, NEW.content_type, NEW.subject, NEW.reply_to, NEW.properties,
        CAST(NEW.body AS BLOB)
    FROM (SELECT 1) LEFT JOIN qrt_queues AS target ON target.name = coalesce(
        (SELECT name FROM qrt_queues WHERE name = NEW.queue),
        (
            SELECT name FROM qrt_queues WHERE name = NEW.queue || '.fifo'
                AND NEW.queue NOT GLOB '*.fifo' AND NEW.queue NOT GLOB 'topic:*'
        ),
        'topic:' || NEW.queue
    );
END;
