# The values from which "make manifests" generates nftproxy.yaml.
image:
  repository: registry.example/nftproxy
  tag: dev
apiServer:
  host: api-server.example
config:
  mode: MODE
