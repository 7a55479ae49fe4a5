# /etc/patroni/config.yml on each of three database hosts. See docs/guides/high-availability.md.
scope: queues
name: ${NAME}

restapi:
  listen: ${ADDRESS}:8008
  connect_address: ${ADDRESS}:8008
  authentication: {username: patroni, password: "${PATRONI_PASSWORD}"}

# Not `etcd3`: with that, Patroni 3.0.2 overwrites the leader key without comparing it. A former
# primary that returns from a partition can then take the key from its successor.
etcd:
  hosts: ["${DB1}:2379", "${DB2}:2379", "${DB3}:2379"]

# Read once, when the cluster is made. Change these later with `patronictl edit-config`.
bootstrap:
  initdb:
    - encoding: UTF8
    - locale: C
    - data-checksums
  dcs:
    # A commit waits for one replica, and only that replica can be promoted.
    synchronous_mode: true
    # With no replica left, commits wait. Otherwise they would go on with a single copy.
    synchronous_mode_strict: true
    # A lost primary is replaced after ttl seconds. Keep loop_wait + 2 * retry_timeout below it.
    ttl: 20
    loop_wait: 2
    retry_timeout: 8
    # A primary that crashed and does not start again in this time is replaced.
    primary_start_timeout: 20
    postgresql:
      # A former primary discards the commits that no replica has, and rejoins.
      use_pg_rewind: true
      parameters:
        # Commits wait for a silent replica this long, and then Patroni picks the other.
        wal_sender_timeout: 5s
        wal_receiver_timeout: 5s
        wal_receiver_status_interval: 1s
        wal_retrieve_retry_interval: 1s
        # End the sessions of a node that has vanished.
        tcp_keepalives_idle: 10
        tcp_keepalives_interval: 5
        tcp_keepalives_count: 3

postgresql:
  listen: ${ADDRESS}:5432
  connect_address: ${ADDRESS}:5432
  bin_dir: ${POSTGRES_BIN}
  data_dir: /var/lib/postgresql/queues
  pgpass: /var/lib/postgresql/queues.pgpass
  use_unix_socket: true
  parameters:
    unix_socket_directories: /var/run/postgresql
  authentication:
    superuser: {username: postgres, password: "${POSTGRES_PASSWORD}"}
    replication: {username: replicator, password: "${REPLICATION_PASSWORD}"}
  pg_hba:
    - local all all scram-sha-256
    - host all all ${NETWORK} scram-sha-256
    - host replication replicator ${NETWORK} scram-sha-256
