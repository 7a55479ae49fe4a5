-- Every write reads qrt_format first. So this lock waits for the writes that began at level 1, and
-- later ones see level 2. Writes queue behind the request, so each attempt is short.
DO $$
BEGIN
    PERFORM set_config('lock_timeout', '500ms', true);
    FOR attempt IN 1 .. 30 LOOP
        BEGIN
            LOCK TABLE qrt_format IN ACCESS EXCLUSIVE MODE;
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_sleep(0.5);
        END;
    END LOOP;
    RAISE 'a long transaction, such as pg_dump, is using qrt_format: upgrade when it has ended';
END $$;
