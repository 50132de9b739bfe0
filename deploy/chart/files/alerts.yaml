# kube-proxy exports the kubeproxy_ metrics too. The match with
# nftproxy_build_info keeps these alerts off the nodes that still run it.
groups:
  - name: nftproxy
    rules:
      - alert: NFTProxySyncStale
        # An idle proxy does not sync, so age alone is no fault.
        expr: |
          max without (ip_family) (
            kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds
            unless kubeproxy_sync_proxy_rules_last_timestamp_seconds >= kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds
            unless timestamp(kubeproxy_sync_proxy_rules_last_timestamp_seconds) - kubeproxy_sync_proxy_rules_last_timestamp_seconds < 60
          )
          and on (job, instance) nftproxy_build_info
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Changes to Services are not reaching the rules of {{ $labels.instance }}.
      - alert: NFTProxySyncFailing
        expr: |
          max without (ip_family) (increase(kubeproxy_sync_proxy_rules_nftables_sync_failures_total[5m])) > 0
          and on (job, instance) nftproxy_build_info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Syncs keep failing on {{ $labels.instance }}; its log names the cause.
      - alert: NFTProxyWatchStale
        expr: max without (resource) (nftproxy_watch_stale_seconds) > 300
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is out of touch with the API server, and serves its last known rules."
      - alert: NFTProxyRepeatedRepairs
        expr: sum without (reason) (increase(nftproxy_repairs_total[30m])) > 5
        labels:
          severity: warning
        annotations:
          summary: Something on {{ $labels.instance }} keeps changing or flushing the proxy's rules.
      - alert: NFTProxyConfigRejected
        expr: sum without (result) (increase(nftproxy_config_reloads_total{result="failure"}[1h])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refused a new configuration, and could not restart with it."
