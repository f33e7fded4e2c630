# Prometheus's alert rules for Owlpost. Each alert has a section of its name in docs/runbook.md.
# The first needs the scrape jobs' names to start with "owlpost". The thresholds are a start; change them to suit.
groups:
  - name: owlpost-servers
    rules:
      - alert: OwlpostDown
        expr: up{job=~"owlpost.*"} == 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} does not answer." }
      - alert: OwlpostRefusing
        expr: sum by (instance, kind) (rate(owlpost_refusals_total{kind=~"overloaded|unavailable|limit-reached"}[5m])) > 1
        for: 10m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} refuses requests as {{ $labels.kind }}." }
      - alert: OwlpostDescriptorsLow
        expr: process_open_fds / process_max_fds > 0.8 and on (instance) owlpost_connections
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} is near its limit of file descriptors." }

  - name: owlpost-storage
    rules:
      - alert: OwlpostDiskFull
        expr: owlpost_disk_full == 1
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} refuses publishes for lack of space." }
      - alert: OwlpostDiskFilling
        expr: predict_linear(owlpost_disk_available_bytes[1h], 6 * 3600) < 0
        for: 30m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} will fill its disk within six hours." }
      - alert: OwlpostSyncsSlow
        expr: histogram_quantile(0.99, rate(owlpost_sync_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} waits long for its storage." }
      - alert: OwlpostDamage
        expr: >-
          sum by (instance) (
            increase(owlpost_refusals_total{server="hub", kind="damaged"}[1h])
            or increase(owlpost_detachments_total{server="hub", reason="damaged"}[1h])
          ) > 0
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} has met damaged data." }
      - alert: OwlpostStoreUnreachable
        expr: owlpost_store_ready == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} lacks ZooKeeper, or enough bookies." }
      - alert: OwlpostBookieMissing
        expr: max by (state) (owlpost_bookies{state!="writable"}) > 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "A bookie is {{ $labels.state }}, so new entries may have fewer copies." }

  # The first three need --metrics-topic.
  - name: owlpost-subscriptions
    rules:
      - alert: OwlpostBacklogOld
        expr: max by (topic, subscription) (owlpost_subscription_backlog_age_seconds) > 600
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.subscription }} of {{ $labels.topic }} is ten minutes behind." }
      - alert: OwlpostNobodyHolds
        expr: >-
          max by (topic, subscription) (owlpost_subscription_holders) == 0
          and max by (topic, subscription) (owlpost_subscription_backlog_messages) > 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.subscription }} of {{ $labels.topic }} has a backlog, and nobody to take it." }
      - alert: OwlpostDeadLetters
        expr: max by (topic, subscription) (owlpost_subscription_dead_letters) > 0
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.subscription }} of {{ $labels.topic }} has dead letters." }
      - alert: OwlpostSubscriptionsLeftOut
        expr: max(owlpost_subscriptions_left_out) == 1
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "Some selected subscriptions have no metrics." }
      - alert: OwlpostQuotaNearlyUsed
        expr: >-
          sum by (prefix, resource) (owlpost_quota_used{resource!~".*-rate"})
          / max by (prefix, resource) (owlpost_quota_limit) > 0.9
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "The prefix {{ $labels.prefix }} has used nine tenths of its {{ $labels.resource }}." }
