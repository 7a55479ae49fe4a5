-- A blob is compressed only with lz4, because pglz costs more than the writing that it saves. Either
-- way, one that fits a page stays in its row.
DO $$
BEGIN
    IF EXISTS (
        SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)
    ) THEN
        EXECUTE 'ALTER TABLE qrt_blobs
            ALTER ends SET STORAGE PLAIN, ALTER shares SET STORAGE PLAIN,
            ALTER ids SET STORAGE MAIN, ALTER ids SET COMPRESSION lz4,
            ALTER data SET STORAGE MAIN, ALTER data SET COMPRESSION lz4';
    ELSE
        ALTER TABLE qrt_blobs
            ALTER ends SET STORAGE PLAIN, ALTER shares SET STORAGE PLAIN,
            ALTER ids SET STORAGE EXTERNAL, ALTER data SET STORAGE EXTERNAL,
            SET (toast_tuple_target = 8160);
    END IF;
END $$;
