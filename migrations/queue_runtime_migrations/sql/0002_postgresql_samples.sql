-- Drops the bodies that ANALYZE sampled at level 1. Setting a column's type does that, and rewrites
-- nothing. It must follow the lock on qrt_format, or it could deadlock with a write.
DO $$
BEGIN
    IF EXISTS (
        SELECT FROM pg_stats
        WHERE schemaname = current_schema() AND tablename = 'qrt_messages' AND attname = 'data'
    ) THEN
        ALTER TABLE qrt_messages ALTER data TYPE bytea;
        ALTER TABLE qrt_messages ALTER data SET STORAGE EXTERNAL;
    END IF;
EXCEPTION WHEN feature_not_supported OR lock_not_available THEN
    -- A user's view or long query is in the way. Sampling goes on, so that it replaces them.
    ALTER TABLE qrt_messages ALTER data SET STATISTICS -1;
END $$;
