-- ANALYZE copies sampled values into pg_statistic, where erasing a message would not reach them.
-- No plan needs these columns. This blocks no write, and makes an autovacuum give way.
ALTER TABLE qrt_messages ALTER data SET STATISTICS 0


ALTER TABLE qrt_blobs ALTER ids SET STATISTICS 0, ALTER data SET STATISTICS 0


ALTER TABLE qrt_outbox
    ALTER message_id SET STATISTICS 0, ALTER session_id SET STATISTICS 0,
    ALTER correlation_id SET STATISTICS 0, ALTER content_type SET STATISTICS 0,
    ALTER subject SET STATISTICS 0, ALTER reply_to SET STATISTICS 0,
    ALTER properties SET STATISTICS 0, ALTER body SET STATISTICS 0


ALTER TABLE qrt_outbox_refused
    ALTER message_id SET STATISTICS 0, ALTER session_id SET STATISTICS 0,
    ALTER correlation_id SET STATISTICS 0, ALTER content_type SET STATISTICS 0,
    ALTER subject SET STATISTICS 0, ALTER reply_to SET STATISTICS 0,
    ALTER properties SET STATISTICS 0, ALTER body SET STATISTICS 0, ALTER reason SET STATISTICS 0
