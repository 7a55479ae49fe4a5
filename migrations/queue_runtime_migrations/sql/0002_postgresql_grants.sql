-- The new objects get the owner and the grants of the old ones, whoever runs the upgrade.
DO $$
DECLARE
    owner regrole := (SELECT relowner FROM pg_class WHERE oid = 'qrt_log'::regclass);
    tables text[] := '{qrt_outbox,qrt_outbox_refused,qrt_blobs,qrt_shared,qrt_ids,qrt_indexed}';
    functions text[] := '{qrt_append_v2,qrt_append_one_v2,qrt_poll_outbox_v2,qrt_check_properties_v2}';
    name text;
    role text;
    privilege text;
BEGIN
    FOR role, privilege IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, privilege_type
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = 'qrt_log'::regclass
        UNION ALL
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, privilege_type
        FROM pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner)))
        WHERE oid = 'qrt_append_v1'::regproc
    LOOP
        IF privilege = 'EXECUTE' THEN
            EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', array_to_string(functions, ','), role);
            CONTINUE;
        END IF;
        EXECUTE format('GRANT %s ON %s TO %s', privilege, array_to_string(tables, ','), role);
        IF privilege = 'DELETE' THEN
            -- Locking a row before deleting it needs this.
            EXECUTE format('GRANT UPDATE ON %s TO %s', array_to_string(tables, ','), role);
        ELSIF privilege = 'SELECT' THEN
            -- pg_dump reads the sequence.
            EXECUTE format('GRANT SELECT ON SEQUENCE qrt_outbox_id_seq TO %s', role);
        ELSIF privilege = 'INSERT' AND role <> 'PUBLIC' THEN
            EXECUTE format('GRANT EXECUTE ON FUNCTION qrt_send TO %s', role);
        END IF;
    END LOOP;
    BEGIN
        FOREACH name IN ARRAY tables LOOP
            EXECUTE format('ALTER TABLE %s OWNER TO %s', name, owner);
        END LOOP;
        FOREACH name IN ARRAY functions || 'qrt_send'::text LOOP
            EXECUTE format('ALTER FUNCTION %s OWNER TO %s', name, owner);
        END LOOP;
    EXCEPTION WHEN insufficient_privilege THEN
        -- This role may not give objects to the owner, who has the grants above instead.
        NULL;
    END;
END $$;
