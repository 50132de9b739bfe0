apiVersion: v2
name: nftproxy
description: A replacement for kube-proxy that programs nftables over netlink
type: application
version: 0.1.0
