# Two nodes on PostgreSQL, behind a TCP balancer. See docs/operations.md.
name: queue-runtime-postgres

x-service: &service
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  logging:
    driver: local

x-node: &node
  <<: *service
  build:
    context: ..
    dockerfile: docker/Dockerfile
  environment: &node-environment
    QUEUE_RUNTIME_KEY: ${QUEUE_RUNTIME_KEY:?set it to name:secret}
    QUEUE_RUNTIME_HOST_NAMES: balancer,${QUEUE_RUNTIME_HOST_NAMES:-localhost}
    QUEUE_RUNTIME_DATABASE: postgresql://queues@postgres/queues
    # Outside the URL, a password needs no percent-encoding.
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a password for the database}
  volumes:
    # Clients reach either node, so both must present the same certificate.
    - tls:/data/tls
  read_only: true
  cap_drop: [ALL]
  # Above shutdown_timeout, and leaves time for the last snapshots.
  stop_grace_period: 30s
  depends_on:
    postgres:
      condition: service_healthy

services:
  node1:
    <<: *node
    environment:
      <<: *node-environment
      QUEUE_RUNTIME_ADVERTISE: node1

  node2:
    <<: *node
    environment:
      <<: *node-environment
      QUEUE_RUNTIME_ADVERTISE: node2

  balancer:
    <<: *service
    image: haproxy:2.6-alpine
    ports:
      - ${PUBLISH:-127.0.0.1:9672}:9672
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    read_only: true
    cap_drop: [ALL]
    # Two for each of the connections that haproxy.cfg allows.
    ulimits:
      nofile: 20000
    # The image's own signal waits for clients to hang up, and these never do.
    stop_signal: SIGTERM
    depends_on: [node1, node2]

  postgres:
    <<: *service
    image: postgres:15
    environment:
      POSTGRES_USER: queues
      POSTGRES_DB: queues
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a password for the database}
      POSTGRES_INITDB_ARGS: --encoding=UTF8 --data-checksums
    volumes:
      - postgres:/var/lib/postgresql/data
    shm_size: 256m
    stop_grace_period: 1m
    healthcheck:
      # By TCP: while the image sets a database up, a passing server answers on the socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=queues]
      interval: 5s
      start_period: 1m

volumes:
  postgres:
  tls:
