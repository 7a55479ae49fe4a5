-- Checks a message's properties, and returns the bytes that they count towards its size.
CREATE FUNCTION qrt_check_properties_v2(properties jsonb) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    name text;
    value jsonb;
    spelled text;
    valid boolean;
    total integer := 0;
    size bigint := 0;
BEGIN
    IF jsonb_typeof(properties) <> 'object' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'qrt_send: properties must be a JSON object';
    END IF;
    FOR name, value IN SELECT * FROM jsonb_each(properties) LOOP
        total := total + 1;
        IF total > 1000 OR length(name) > 1024 THEN
            RAISE invalid_parameter_value USING MESSAGE =
                'qrt_send: the limit is 1,000 properties, with names of 1,024 characters';
        END IF;
        spelled := value ->> 'value';
        valid := CASE jsonb_typeof(value)
            WHEN 'array' THEN false
            WHEN 'number' THEN scale(value::numeric) > 0
                OR value::numeric BETWEEN -9223372036854775808 AND 9223372036854775807
            WHEN 'object' THEN jsonb_typeof(value -> 'value') = 'string' AND CASE value ->> 'type'
                WHEN 'bytes' THEN spelled ~ '^[A-Za-z0-9+/]*={0,2}$' AND length(spelled) % 4 = 0
                WHEN 'uuid' THEN replace(spelled, '-', '') ~* '^[0-9a-f]{32}$'
                WHEN 'datetime' THEN spelled ~ '^\d{4}-\d\d-\d\d[T ]\d\d:[0-9:.]+(Z|[+-][0-9:]+)$'
                WHEN 'float' THEN spelled ~* '^[+-]?(nan|inf|infinity|(\d+\.?\d*|\.\d+)(e[+-]?\d+)?)$'
            END
            ELSE true
        END;
        IF valid IS NOT TRUE THEN
            RAISE invalid_parameter_value USING MESSAGE = format(
                'qrt_send: property %s must be a string, a 64-bit number, a boolean, null, or an '
                'object with a "type" of bytes, uuid, datetime or float and a valid string "value"',
                to_json(name)
            );
        END IF;
        size := size + octet_length(name) + CASE
            WHEN jsonb_typeof(value) = 'string' THEN octet_length(value #>> '{}')
            WHEN value ->> 'type' = 'bytes' THEN length(rtrim(spelled, '='))::bigint * 3 / 4
            ELSE 8
        END;
    END LOOP;
    RETURN size;
END $$;


-- One function takes every type of body, so that one GRANT, with no signature, allows sending.
-- It runs as its owner, so it finds nothing through a schema in which a caller could create objects.
CREATE FUNCTION qrt_send(
    queue text, body anycompatible,
    session_id text DEFAULT NULL, message_id text DEFAULT NULL, properties jsonb DEFAULT NULL,
    correlation_id text DEFAULT NULL, content_type text DEFAULT NULL, subject text DEFAULT NULL,
    reply_to text DEFAULT NULL, ttl interval DEFAULT NULL, delay interval DEFAULT NULL,
    scheduled_for timestamptz DEFAULT NULL
) RETURNS text LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $qrt_send$
DECLARE
    target text;
    described text;
    settings jsonb;
    data bytea;
    size bigint;
    problem text;
BEGIN
    SELECT q.name, convert_from(q.settings, 'UTF8')::jsonb INTO target, settings
    FROM @schema@.qrt_queues AS q WHERE q.name = queue;
    IF NOT FOUND AND queue NOT LIKE '%.fifo' AND queue NOT LIKE 'topic:%' THEN
        SELECT q.name, convert_from(q.settings, 'UTF8')::jsonb INTO target, settings
        FROM @schema@.qrt_queues AS q WHERE q.name = queue || '.fifo';
    END IF;
    IF target IS NULL THEN
        SELECT q.name, convert_from(q.settings, 'UTF8')::jsonb INTO target, settings
        FROM @schema@.qrt_queues AS q WHERE q.name = 'topic:' || queue;
    END IF;
    IF target IS NULL THEN
        IF length(queue) <= 266 AND queue ~ '^topic:[A-Za-z0-9_-][A-Za-z0-9_./-]*$' THEN
            RAISE undefined_object USING MESSAGE =
                format('qrt_send: there is no topic %L', substr(queue, 7));
        END IF;
        IF length(queue) <= 260 AND queue ~ '^[A-Za-z0-9_-][A-Za-z0-9_./-]*$' THEN
            RAISE undefined_object USING MESSAGE =
                format('qrt_send: there is no queue %L, and no topic of that name', queue);
        END IF;
        -- The text is not repeated, because it may be a connection string or a body.
        RAISE invalid_parameter_value USING MESSAGE =
            'qrt_send: that is not a queue name: use up to 260 letters, digits, "_", "-", "." and "/"';
    END IF;
    IF settings ->> 'topic' <> '' THEN
        RAISE wrong_object_type USING MESSAGE = format(
            'qrt_send: %L is a subscription: send to its topic, %L', target, settings ->> 'topic'
        );
    END IF;
    described := CASE
        WHEN target LIKE 'topic:%' THEN format('the topic %L', substr(target, 7))
        ELSE format('the queue %L', target)
    END;
    IF settings ->> 'send_enabled' = 'false' THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE =
            format('qrt_send: sending to %s is turned off', described);
    END IF;

    IF pg_typeof(body) = 'bytea'::regtype THEN
        data := body;
    ELSIF pg_typeof(body) = ANY('{text,varchar,bpchar,json,jsonb}'::regtype[]) THEN
        data := convert_to(body::text, 'UTF8');
    END IF;
    problem := CASE
        WHEN data IS NULL THEN 'body must be text, json, jsonb or bytea, and not null'
        WHEN session_id IS NULL AND settings ->> 'sessions' = 'true' THEN
            'this queue has sessions, so each message needs a session_id'
        WHEN message_id = '' THEN 'message_id must not be empty'
        WHEN length(message_id) > 128 THEN 'message_id has more than 128 characters'
        WHEN length(session_id) > 128 THEN 'session_id has more than 128 characters'
        WHEN length(correlation_id) > 128 THEN 'correlation_id has more than 128 characters'
        WHEN length(content_type) > 1024 THEN 'content_type has more than 1,024 characters'
        WHEN length(subject) > 1024 THEN 'subject has more than 1,024 characters'
        WHEN length(reply_to) > 1024 THEN 'reply_to has more than 1,024 characters'
        WHEN date_part('epoch', ttl) NOT BETWEEN 0.001 AND 3153600000 THEN
            'ttl must be from 1 millisecond to 100 years'
        WHEN date_part('epoch', delay) NOT BETWEEN 0 AND 3153600000 THEN
            'delay must be from 0 to 100 years'
        WHEN delay IS NOT NULL AND scheduled_for IS NOT NULL THEN
            'give delay or scheduled_for, not both'
        WHEN scheduled_for NOT BETWEEN '0001-01-01Z' AND now() + interval '36500 days' THEN
            'scheduled_for must be a time at most 100 years ahead'
    END;
    IF problem IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'qrt_send: ' || problem;
    END IF;
    size := octet_length(data);
    IF properties IS NOT NULL THEN
        size := size + @schema@.qrt_check_properties_v2(properties);
    END IF;
    IF size > (settings ->> 'max_message_bytes')::bigint THEN
        RAISE program_limit_exceeded USING MESSAGE = format(
            'qrt_send: the message is %s bytes; the max_message_bytes of %s is %s',
            size, described, settings ->> 'max_message_bytes'
        );
    END IF;

    message_id := coalesce(message_id, gen_random_uuid()::text);
    INSERT INTO @schema@.qrt_outbox (
        queue, created_at, size, ttl_ms, delay_ms, scheduled_for, message_id, session_id,
        correlation_id, content_type, subject, reply_to, properties, body
    ) VALUES (
        target, floor(date_part('epoch', clock_timestamp()) * 1000),
        octet_length(data) + coalesce(octet_length(properties::text), 0),
        date_part('epoch', ttl) * 1000, date_part('epoch', delay) * 1000,
        date_part('epoch', scheduled_for) * 1000, message_id, session_id,
        correlation_id, content_type, subject, reply_to, properties::text, data
    );
    RETURN message_id;
END $qrt_send$;


REVOKE ALL ON FUNCTION qrt_send FROM PUBLIC;
