DROP VIEW qrt_events


-- What is copied from this view must not hold a queue's own keys, or the key that signs for SNS.
CREATE VIEW qrt_events AS
SELECT queue.name AS queue, log.stream, log.position, event.key + 1 AS ordinal,
       strftime('%Y-%m-%dT%H:%M:%fZ', log.time / 1000.0, 'unixepoch') AS time,
       json_extract(event.value, '$.type') AS type,
       json_remove(
           event.value, '$.private_key', '$.settings.protocol_data."servicebus-authorization-rules"'
       ) AS event
FROM qrt_log AS log
LEFT JOIN qrt_queues AS queue ON queue.stream = log.stream
JOIN json_each(CAST(log.events AS TEXT), '$.events') AS event
