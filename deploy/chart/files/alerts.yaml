# kube-proxy exports the kubeproxy_ metrics too. The match with
# nftproxy_build_info keeps these alerts off the nodes that still run it.
#
# A scrape without honorLabels, such as kube-prometheus-stack's of kube-proxy, has a namespace and
# a service of its own, and renames ours to exported_... The calls of label_replace undo that.
groups:
  - name: nftproxy
    rules:
      - alert: NFTProxyDown
        # A pod of the chart is known by its container, and any other by what it last exported.
        expr: |
          up{container="nftproxy"} == 0
          or (up == 0 and ignoring (version, go_version) last_over_time(nftproxy_build_info[1d]))
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The proxy on {{ $labels.instance }} does not answer; its rules no longer follow changes.
      - alert: NFTProxyDown
        # A pod that never starts exports nothing, and in an upgrade the old pod answers its scrapes.
        # kube-state-metrics knows it by its image.
        expr: |
          max by (cluster, namespace, pod, container) (kube_pod_container_status_ready) == 0
          and on (cluster, namespace, pod, container) kube_pod_container_info{image_spec=~"(.*/)?nftproxy[:@].*"}
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The proxy's pod {{ $labels.pod }} is not ready.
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
        expr: nftproxy_config_refused == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refuses its configuration file, and could not restart with it."
      - alert: NFTProxyServiceProblem
        # One alert for a Service, however many nodes see its problem.
        expr: |
          count by (cluster, namespace, service, reason) (label_replace(label_replace(
            nftproxy_service_problems,
            "namespace", "$1", "exported_namespace", "(.+)"), "service", "$1", "exported_service", "(.+)"))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Service {{ $labels.namespace }}/{{ $labels.service }} has the problem {{ $labels.reason }}.
      - alert: NFTProxyServiceTurningAway
        # To deny a client outside the source ranges is no fault.
        expr: |
          sum by (cluster, namespace, service) (label_replace(label_replace(
            rate(nftproxy_service_connections_total{outcome=~"rejected|dropped"}[5m]),
            "namespace", "$1", "exported_namespace", "(.+)"), "service", "$1", "exported_service", "(.+)"))
          / sum by (cluster, namespace, service) (label_replace(label_replace(
            rate(nftproxy_service_connections_total{outcome!="denied"}[5m]),
            "namespace", "$1", "exported_namespace", "(.+)"), "service", "$1", "exported_service", "(.+)"))
          > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Most connections to {{ $labels.namespace }}/{{ $labels.service }} find no endpoint.
      - alert: NFTProxyEndpointsRefusing
        # Retries hide these from clients. A rollout causes only short bursts.
        expr: sum without (outcome) (rate(nftproxy_endpoint_refusals_total[2m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Ready pods keep refusing connections from {{ $labels.instance }}; "nftproxy status" names them.
      - alert: NFTProxyConntrackNearlyFull
        expr: nftproxy_conntrack_entries / (nftproxy_conntrack_entries_limit > 0) > 0.9
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The conntrack table of {{ $labels.instance }} is nearly full; a full one drops new connections.
      - alert: NFTProxyConntrackInsertsFailing
        # Two packets that race for one entry fail an insert now and then.
        expr: rate(nftproxy_conntrack_insert_failed_total[5m]) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps losing new connections, as when masquerading runs out of ports."
      - alert: NFTProxyNodeSetAside
        # A node is aside only until its endpoints go, which may be between two evaluations.
        expr: count by (cluster, peer) (max_over_time(nftproxy_node_set_aside[5m]))
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.peer }} was found dead by {{ $value }} of the nodes, which stopped sending it connections."
