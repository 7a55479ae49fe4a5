# Prometheus rules. Name each broker's scrape job queue-runtime, or queue-runtime-SOMETHING.
# Nodes that share a database share a job, and report the same queue figures: hence `max by`.
groups:
  - name: queue-runtime
    rules:
      - alert: BrokerDown
        expr: max by (job) (up{job=~"queue-runtime.*"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No node of {{ $labels.job }} answers scrapes"

      - alert: BrokerNotScraped
        expr: absent(up{job=~"queue-runtime.*"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No scrape job is named queue-runtime, so BrokerDown cannot fire

      - alert: BrokerNodeDown
        expr: up{job=~"queue-runtime.*"} == 0 and on (job) max by (job) (up) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down, and other nodes carry its load"

      - alert: BrokerRestarting
        expr: changes(process_start_time_seconds{job=~"queue-runtime.*"}[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting"

      - alert: BrokerWorkerRestarting
        expr: increase(queue_runtime_server_worker_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Worker {{ $labels.worker }} of {{ $labels.instance }} keeps dying"

      - alert: BrokerDatabaseDown
        expr: queue_runtime_server_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its database"

      - alert: BrokerDiskLow
        expr: queue_runtime_server_disk_free_bytes < 3 * queue_runtime_server_disk_reserve_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize1024 }}B left for its database"

      - alert: BrokerDiskFull
        expr: max_over_time(queue_runtime_server_disk_full[2m]) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses sends, because its disk is full"

      - alert: BrokerCallsFailing
        expr: >-
          sum by (job, error) (rate(queue_runtime_server_errors_total{
            error=~"Throttled|StorageError|ConnectionFailed|OutcomeUnknown|DataDamaged"
          }[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Calls to {{ $labels.job }} keep failing with {{ $labels.error }}"

      - alert: BrokerSendsSlow
        expr: >-
          histogram_quantile(0.99, sum by (job, instance, le) (
            rate(queue_runtime_server_operation_duration_seconds_bucket{operation="send"}[5m])
          )) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One send in a hundred on {{ $labels.instance }} takes over a second"

      # 80% of the default connections.max_open.
      - alert: BrokerConnectionsHigh
        expr: sum by (job) (queue_runtime_server_connections) > 8000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has nearly as many connections as one node can take"

      - alert: BrokerCertificateExpiring
        expr: queue_runtime_server_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} has {{ $value | humanizeDuration }} left"

      - alert: BrokerReloadFailed
        expr: queue_runtime_server_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its new {{ $labels.what }}, and goes on with the old"

      - alert: QueueUnreadable
        expr: queue_runtime_queue_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read {{ $labels.queue }}"

      - alert: QueueNearlyFull
        expr: >-
          max by (job, queue) (
            sum without (state) (queue_runtime_queue_messages) / queue_runtime_queue_max_messages > 0.8
            or queue_runtime_queue_bytes / queue_runtime_queue_max_bytes > 0.8
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }} is {{ $value | humanizePercentage }} full"

      - alert: QueueBehind
        expr: max by (job, queue) (queue_runtime_queue_oldest_message_age_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A message in {{ $labels.queue }} has waited {{ $value | humanizeDuration }}"

      - alert: QueueDeadLettering
        expr: max by (job, queue) (increase(queue_runtime_queue_dead_lettered_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has new dead letters"

      - alert: QueueSessionsHalted
        expr: max by (job, queue) (queue_runtime_queue_halted_sessions) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} sessions of {{ $labels.queue }} are halted by dead letters"

      # It fires before an encrypted message goes stale, at the default max_message_age of 300.
      - alert: QueueOutboxBehind
        expr: max by (job, queue, topic) (queue_runtime_queue_outbox_oldest_age_seconds{state="waiting"}) > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A message for {{ $labels.queue }}{{ $labels.topic }} has been in the outbox for {{ $value | humanizeDuration }}"

      - alert: QueueOutboxRefused
        expr: max by (job, queue, topic) (queue_runtime_queue_outbox_messages{state="refused"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }}{{ $labels.topic }} has refused {{ $value }} committed messages from the outbox"

      - alert: TopicUnreadable
        expr: queue_runtime_topic_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The topic {{ $labels.topic }} cannot be read"

      - alert: TopicOverdue
        expr: max by (job, topic) (queue_runtime_topic_overdue_messages) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.topic }} has scheduled messages that it cannot publish"
