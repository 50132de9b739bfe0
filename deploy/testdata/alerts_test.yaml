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
      - {series: 'nftproxy_config_refused{instance="bad"}', values: 0x4 1x120 0x5}
      - {series: 'nftproxy_config_refused{instance="good"}', values: 0x130}
    alert_rule_test:
      - {alertname: NFTProxyConfigRejected, eval_time: 4m}
      - &refused
        alertname: NFTProxyConfigRejected
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "bad refuses its configuration file, and could not restart with it."}
      - {<<: *refused, eval_time: 125m}
      - {alertname: NFTProxyConfigRejected, eval_time: 126m}

  - name: down
    interval: 1m
    input_series:
      - {series: 'up{instance="bad-swapped", pod="a"}', values: 1x4 0x120}
      - {series: 'nftproxy_build_info{instance="bad-swapped", pod="a", version="v1", go_version="go1"}', values: 1x4 stale}
      - {series: 'up{instance="bad-never-up", container="nftproxy"}', values: _x5 0x120}
      - {series: 'up{instance="restarted", container="nftproxy"}', values: 1x4 0x2 1x120}
      - {series: 'up{instance="kube-proxy", container="kube-proxy"}', values: 0x125}
      - {series: 'nftproxy_build_info{instance="rolled-back", pod="b", version="v1", go_version="go1"}', values: 1x4 stale}
      - {series: 'up{instance="rolled-back", pod="c"}', values: _x5 0x120}
    alert_rule_test:
      - {alertname: NFTProxyDown, eval_time: 7m}
      - &down
        alertname: NFTProxyDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: bad-swapped, pod: a, severity: critical}
            exp_annotations: {summary: The proxy on bad-swapped does not answer; its rules no longer follow changes.}
          - exp_labels: {instance: bad-never-up, container: nftproxy, severity: critical}
            exp_annotations: {summary: The proxy on bad-never-up does not answer; its rules no longer follow changes.}
      - {<<: *down, eval_time: 120m}

  - name: Service problem
    interval: 1m
    input_series:
      - {series: 'nftproxy_service_problems{instance="a", namespace="ns", service="bad", reason="OverLimit"}', values: 1x9 stale}
      - {series: 'nftproxy_service_problems{instance="b", namespace="ns", service="bad", reason="OverLimit"}', values: 1x9 stale}
      - {series: 'nftproxy_service_problems{instance="a", namespace="ns", service="brief", reason="OverLimit"}', values: _x5 1x2 stale}
    alert_rule_test:
      - alertname: NFTProxyServiceProblem
        eval_time: 6m
        exp_alerts:
          - exp_labels: {namespace: ns, service: bad, reason: OverLimit, severity: warning}
            exp_annotations: {summary: Service ns/bad has the problem OverLimit.}
      - {alertname: NFTProxyServiceProblem, eval_time: 10m}

  - name: connections turned away
    interval: 1m
    input_series:
      - {series: 'nftproxy_service_connections_total{instance="a", namespace="ns", service="bad", outcome="forwarded"}', values: 0+10x15}
      - {series: 'nftproxy_service_connections_total{instance="a", namespace="ns", service="bad", outcome="denied"}', values: 0+90x15}
      - {series: 'nftproxy_service_connections_total{instance="b", namespace="ns", service="bad", outcome="rejected"}', values: 0+6x15}
      - {series: 'nftproxy_service_connections_total{instance="c", namespace="ns", service="bad", outcome="dropped"}', values: 0+6x15}
      - {series: 'nftproxy_service_connections_total{namespace="ns", service="some", outcome="forwarded"}', values: 0+10x15}
      - {series: 'nftproxy_service_connections_total{namespace="ns", service="some", outcome="rejected"}', values: 0+9x15}
      - {series: 'nftproxy_service_connections_total{namespace="ns", service="scanned", outcome="denied"}', values: 0+90x15}
      - {series: 'nftproxy_service_connections_total{namespace="ns", service="idle", outcome="rejected"}', values: 7x15}
      - {series: 'nftproxy_service_connections_total{namespace="ns", service="once", outcome="rejected"}', values: 0x8 1x6}
    alert_rule_test:
      - alertname: NFTProxyServiceTurningAway
        eval_time: 13m
        exp_alerts:
          - exp_labels: {namespace: ns, service: bad, severity: warning}
            exp_annotations: {summary: Most connections to ns/bad find no endpoint.}

  - name: refusals
    interval: 1m
    input_series:
      - {series: 'nftproxy_endpoint_refusals_total{instance="bad", outcome="retried"}', values: 0+10x15}
      - {series: 'nftproxy_endpoint_refusals_total{instance="bad", outcome="refused"}', values: 0x15}
      - {series: 'nftproxy_endpoint_refusals_total{instance="rollout", outcome="retried"}', values: 0x8 500x7}
    alert_rule_test:
      - alertname: NFTProxyEndpointsRefusing
        eval_time: 13m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: Ready pods keep refusing connections from bad; "nftproxy status" names them.}

  - name: conntrack
    interval: 1m
    input_series:
      - {series: 'nftproxy_conntrack_entries{instance="bad"}', values: 95x20}
      - {series: 'nftproxy_conntrack_entries_limit{instance="bad"}', values: 100x20}
      - {series: 'nftproxy_conntrack_entries{instance="busy"}', values: 85x20}
      - {series: 'nftproxy_conntrack_entries_limit{instance="busy"}', values: 100x20}
      - {series: 'nftproxy_conntrack_entries{instance="unlimited"}', values: 95x20}
      - {series: 'nftproxy_conntrack_entries_limit{instance="unlimited"}', values: 0x20}
      - {series: 'nftproxy_conntrack_insert_failed_total{instance="bad"}', values: 0+60x20}
      - {series: 'nftproxy_conntrack_insert_failed_total{instance="races"}', values: 0+1x20}
      - {series: 'nftproxy_conntrack_insert_failed_total{instance="one-burst"}', values: 0x10 900x9}
    alert_rule_test:
      - alertname: NFTProxyConntrackNearlyFull
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: The conntrack table of bad is nearly full; a full one drops new connections.}
      - alertname: NFTProxyConntrackInsertsFailing
        eval_time: 14m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "bad keeps losing new connections, as when masquerading runs out of ports."}

  - name: node set aside
    interval: 1m
    input_series:
      - {series: 'nftproxy_node_set_aside{instance="a", peer="bad"}', values: _x3 1 stale}
      - {series: 'nftproxy_node_set_aside{instance="b", peer="bad"}', values: _x3 1 stale}
    alert_rule_test:
      - {alertname: NFTProxyNodeSetAside, eval_time: 2m}
      - alertname: NFTProxyNodeSetAside
        eval_time: 6m
        exp_alerts:
          - exp_labels: {peer: bad, severity: warning}
            exp_annotations: {summary: "bad was found dead by 2 of the nodes, which stopped sending it connections."}
      - {alertname: NFTProxyNodeSetAside, eval_time: 9m}

  - name: the labels of kube-prometheus-stack, after a change of image
    interval: 1m
    input_series:
      - series: 'nftproxy_service_problems{job="kube-proxy", namespace="kube-system", service="kps-kube-proxy", exported_namespace="ns", exported_service="bad", reason="OverLimit"}'
        values: 1x15
      - series: 'nftproxy_service_connections_total{job="kube-proxy", namespace="kube-system", service="kps-kube-proxy", exported_namespace="ns", exported_service="bad", outcome="rejected"}'
        values: 0+6x15
      - series: 'nftproxy_service_connections_total{job="kube-proxy", namespace="kube-system", service="kps-kube-proxy", exported_namespace="ns", exported_service="busy", outcome="forwarded"}'
        values: 0+900x15
      - {series: 'up{job="kube-proxy", namespace="kube-system", pod="never", container="kube-proxy"}', values: 0x15}
      - {series: 'kube_pod_container_status_ready{job="kube-state-metrics", namespace="kube-system", pod="never", container="kube-proxy"}', values: 0x15}
      - {series: 'kube_pod_container_info{namespace="kube-system", pod="never", container="kube-proxy", image_spec="r.example/team/nftproxy:v2"}', values: 1x15}
      - {series: 'kube_pod_container_status_ready{job="kube-state-metrics", namespace="kube-system", pod="works", container="kube-proxy"}', values: 0x2 1x13}
      - {series: 'kube_pod_container_info{namespace="kube-system", pod="works", container="kube-proxy", image_spec="r.example/team/nftproxy:v1"}', values: 1x15}
      - {series: 'kube_pod_container_status_ready{job="kube-state-metrics", namespace="kube-system", pod="theirs", container="kube-proxy"}', values: 0x15}
      - {series: 'kube_pod_container_info{namespace="kube-system", pod="theirs", container="kube-proxy", image_spec="r.example/kube-proxy:v1.34.1"}', values: 1x15}
    alert_rule_test:
      - alertname: NFTProxyServiceProblem
        eval_time: 13m
        exp_alerts:
          - exp_labels: {namespace: ns, service: bad, reason: OverLimit, severity: warning}
            exp_annotations: {summary: Service ns/bad has the problem OverLimit.}
      - alertname: NFTProxyServiceTurningAway
        eval_time: 13m
        exp_alerts:
          - exp_labels: {namespace: ns, service: bad, severity: warning}
            exp_annotations: {summary: Most connections to ns/bad find no endpoint.}
      - alertname: NFTProxyDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {namespace: kube-system, pod: never, container: kube-proxy, severity: critical}
            exp_annotations: {summary: The proxy's pod never is not ready.}
