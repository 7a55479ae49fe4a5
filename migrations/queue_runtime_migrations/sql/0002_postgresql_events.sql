-- A role that may read this view must not get a queue's own keys, or the key that signs for SNS.
CREATE OR REPLACE VIEW qrt_events AS
SELECT queue.name AS queue, log.stream, log.position, event.ordinal,
       to_timestamp(log.time / 1000.0) AS time,
       event.value ->> 'type' AS type,
       (event.value - 'private_key')
           #- '{settings,protocol_data,servicebus-authorization-rules}' AS event
FROM qrt_log AS log
LEFT JOIN qrt_queues AS queue ON queue.stream = log.stream
CROSS JOIN jsonb_array_elements(
    regexp_replace(
        convert_from(log.events, 'UTF8'), '(?<!\\)((\\\\)*)\\u0000', '\1\\ufffd', 'g'
    )::jsonb -> 'events'
) WITH ORDINALITY AS event (value, ordinal)
