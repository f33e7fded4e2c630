# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: each alert fires for the server or subscription that is in trouble, and for no other
    interval: 1m
    input_series:
      - { series: 'up{job="owlpost-hubs", instance="bad"}', values: 0x90 }
      - { series: 'up{job="owlpost-hubs", instance="good"}', values: 1x90 }
      - { series: 'up{job="other", instance="other"}', values: 0x90 }
      - { series: 'owlpost_refusals_total{instance="bad", server="hub", kind="overloaded"}', values: 0+600x90 }
      - { series: 'owlpost_refusals_total{instance="good", server="hub", kind="forbidden"}', values: 0+600x90 }
      - { series: 'owlpost_refusals_total{instance="bad", server="hub", kind="damaged"}', values: 0x90 }
      - { series: 'owlpost_detachments_total{instance="bad", server="hub", reason="damaged"}', values: 0x50 1x40 }
      - { series: 'owlpost_detachments_total{instance="good", server="hub", reason="damaged"}', values: 0x90 }
      - { series: 'owlpost_connections{instance="bad"}', values: 900x90 }
      - { series: 'process_open_fds{instance="bad"}', values: 900x90 }
      - { series: 'process_max_fds{instance="bad"}', values: 1000x90 }
      - { series: 'process_open_fds{instance="other"}', values: 900x90 }
      - { series: 'process_max_fds{instance="other"}', values: 1000x90 }
      - { series: 'owlpost_disk_full{instance="bad"}', values: 1x90 }
      - { series: 'owlpost_disk_full{instance="good"}', values: 0x90 }
      - { series: 'owlpost_disk_available_bytes{instance="bad"}', values: 1000-5x90 }
      - { series: 'owlpost_disk_available_bytes{instance="good"}', values: 1000-1x90 }
      - { series: 'owlpost_sync_duration_seconds_bucket{instance="bad", le="0.5"}', values: 0+90x90 }
      - { series: 'owlpost_sync_duration_seconds_bucket{instance="bad", le="1"}', values: 0+100x90 }
      - { series: 'owlpost_sync_duration_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x90 }
      - { series: 'owlpost_sync_duration_seconds_bucket{instance="good", le="0.5"}', values: 0+100x90 }
      - { series: 'owlpost_sync_duration_seconds_bucket{instance="good", le="+Inf"}', values: 0+100x90 }
      - { series: 'owlpost_store_ready{instance="bad"}', values: 0x90 }
      - { series: 'owlpost_store_ready{instance="good"}', values: 1x90 }
      - { series: 'owlpost_bookies{instance="good", state="writable"}', values: 2x90 }
      - { series: 'owlpost_bookies{instance="good", state="down"}', values: 1x90 }
      - { series: 'owlpost_bookies{instance="good", state="failing"}', values: 0x90 }
      - { series: 'owlpost_subscription_backlog_age_seconds{topic="t", subscription="bad"}', values: 0+60x90 }
      - { series: 'owlpost_subscription_backlog_age_seconds{topic="t", subscription="good"}', values: 0x90 }
      - { series: 'owlpost_subscription_backlog_messages{topic="t", subscription="bad"}', values: 5x90 }
      - { series: 'owlpost_subscription_backlog_messages{topic="t", subscription="good"}', values: 0x90 }
      - { series: 'owlpost_subscription_holders{topic="t", subscription="bad"}', values: 0x90 }
      - { series: 'owlpost_subscription_holders{topic="t", subscription="good"}', values: 0x90 }
      - { series: 'owlpost_subscription_dead_letters{topic="t", subscription="bad"}', values: 1x90 }
      - { series: 'owlpost_subscription_dead_letters{topic="t", subscription="good"}', values: 0x90 }
      - { series: 'owlpost_subscriptions_left_out{instance="bad"}', values: 1x90 }
      - { series: 'owlpost_quota_used{instance="bad", prefix="a/", resource="bytes"}', values: 50x90 }
      - { series: 'owlpost_quota_used{instance="good", prefix="a/", resource="bytes"}', values: 45x90 }
      - { series: 'owlpost_quota_limit{instance="bad", prefix="a/", resource="bytes"}', values: 100x90 }
      - { series: 'owlpost_quota_limit{instance="good", prefix="a/", resource="bytes"}', values: 100x90 }
      - { series: 'owlpost_quota_used{instance="bad", prefix="a/", resource="byte-rate"}', values: 100x90 }
      - { series: 'owlpost_quota_limit{instance="bad", prefix="a/", resource="byte-rate"}', values: 100x90 }
    promql_expr_test:
      - expr: count by (alertname, instance, subscription, state, resource) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - { labels: '{alertname="OwlpostDown", instance="bad"}', value: 1 }
          - { labels: '{alertname="OwlpostRefusing", instance="bad"}', value: 1 }
          - { labels: '{alertname="OwlpostDescriptorsLow", instance="bad"}', value: 1 }
          - { labels: '{alertname="OwlpostDiskFull", instance="bad"}', value: 1 }
          - { labels: '{alertname="OwlpostDiskFilling", instance="bad"}', value: 1 }
          - { labels: '{alertname="OwlpostSyncsSlow", instance="bad"}', value: 1 }
          - { labels: '{alertname="OwlpostDamage", instance="bad"}', value: 1 }
          - { labels: '{alertname="OwlpostStoreUnreachable", instance="bad"}', value: 1 }
          - { labels: '{alertname="OwlpostBookieMissing", state="down"}', value: 1 }
          - { labels: '{alertname="OwlpostBacklogOld", subscription="bad"}', value: 1 }
          - { labels: '{alertname="OwlpostNobodyHolds", subscription="bad"}', value: 1 }
          - { labels: '{alertname="OwlpostDeadLetters", subscription="bad"}', value: 1 }
          - { labels: '{alertname="OwlpostSubscriptionsLeftOut"}', value: 1 }
          - { labels: '{alertname="OwlpostQuotaNearlyUsed", resource="bytes"}', value: 1 }
