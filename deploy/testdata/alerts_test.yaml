# For "promtool test rules". In each case only the instances named "bad..." may fire.
rule_files: [../chart/files/alerts.yaml]
tests:
  - name: stale sync
    interval: 1m
    input_series:
      - {series: 'nftproxy_build_info{instance="bad"}', values: 1x20}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="bad", ip_family="IPv4"}', values: 0x9 600x10}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="bad", ip_family="IPv6"}', values: 0x9 600x10}
      - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="bad", ip_family="IPv4"}', values: 0x20}
      - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="bad", ip_family="IPv6"}', values: 0x20}

      - {series: 'nftproxy_build_info{instance="bad-never-synced"}', values: _x10 1x10}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="bad-never-synced"}', values: _x10 600x10}

      - {series: 'nftproxy_build_info{instance="idle"}', values: 1x20}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="idle"}', values: 0x20}
      - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="idle"}', values: 0.1x20}

      - {series: 'nftproxy_build_info{instance="busy"}', values: 1x20}
      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="busy"}', values: 0+60x20}
      - {series: 'kubeproxy_sync_proxy_rules_last_timestamp_seconds{instance="busy"}', values: -1+60x20}

      - {series: 'kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds{instance="kube-proxy"}', values: 1x20}
    alert_rule_test:
      - {alertname: NFTProxySyncStale, eval_time: 14m}
      - alertname: NFTProxySyncStale
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: Changes to Services are not reaching the rules of bad.}
          - exp_labels: {instance: bad-never-synced, severity: critical}
            exp_annotations: {summary: Changes to Services are not reaching the rules of bad-never-synced.}

  - name: failing sync
    interval: 1m
    input_series:
      - {series: 'nftproxy_build_info{instance="bad"}', values: 1x30}
      - {series: 'kubeproxy_sync_proxy_rules_nftables_sync_failures_total{instance="bad", ip_family="IPv4"}', values: 0+2x15 30x14}
      - {series: 'nftproxy_build_info{instance="once"}', values: 1x30}
      - {series: 'kubeproxy_sync_proxy_rules_nftables_sync_failures_total{instance="once", ip_family="IPv4"}', values: 0 4x29}
      - {series: 'kubeproxy_sync_proxy_rules_nftables_sync_failures_total{instance="kube-proxy", ip_family="IPv4"}', values: 0+2x30}
    alert_rule_test:
      - {alertname: NFTProxySyncFailing, eval_time: 4m}
      - alertname: NFTProxySyncFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: Syncs keep failing on bad; its log names the cause.}
      - {alertname: NFTProxySyncFailing, eval_time: 25m}

  - name: stale watch
    interval: 1m
    input_series:
      - {series: 'nftproxy_watch_stale_seconds{instance="bad", resource="services"}', values: 0+60x10}
      - {series: 'nftproxy_watch_stale_seconds{instance="bad", resource="endpointslices"}', values: 0+60x10}
      - {series: 'nftproxy_watch_stale_seconds{instance="brief", resource="services"}', values: 0x5 60 120 0x2}
    alert_rule_test:
      - {alertname: NFTProxyWatchStale, eval_time: 4m}
      - alertname: NFTProxyWatchStale
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "bad is out of touch with the API server, and serves its last known rules."}

  - name: repeated repairs
    interval: 1m
    input_series:
      - {series: 'nftproxy_repairs_total{instance="bad", reason="foreign_write"}', values: 0+1x30}
      - {series: 'nftproxy_repairs_total{instance="one-firewall-reload", reason="foreign_write"}', values: 0x20 2x9}
    alert_rule_test:
      - alertname: NFTProxyRepeatedRepairs
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: Something on bad keeps changing or flushing the proxy's rules.}

  - name: rejected configuration
    interval: 1m
    input_series:
      - {series: 'nftproxy_config_reloads_total{instance="bad", result="failure"}', values: 0x5 1x5}
      - {series: 'nftproxy_config_reloads_total{instance="reloaded", result="success"}', values: 0x5 1x5}
    alert_rule_test:
      - {alertname: NFTProxyConfigRejected, eval_time: 5m}
      - alertname: NFTProxyConfigRejected
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "bad refused a new configuration, and could not restart with it."}
