# A prefill server, a decode server and the proxy, on port 8000 of this host's loopback address.
# docs/guides/deployment.md describes it.
name: piton

x-service: &service
  image: piton
  build:
    context: ..
    dockerfile: deploy/cpu.Dockerfile
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *service
  environment:
    PITON_TRANSFER_TOKEN: ${PITON_TRANSFER_TOKEN:?set it to the output of openssl rand -hex 32}
    HF_TOKEN:
    VLLM_API_KEY:
  # One volume, so that the servers download the model once and share its packed weights.
  volumes: ["home:/var/lib/piton"]
  # Piton sizes its threads and its KV cache by these limits.
  cpus: ${CPUS:-2}
  mem_limit: ${MEMORY:-8g}
  shm_size: 1g
  # --shutdown-timeout, and 20 s to exit.
  stop_grace_period: 80s

services:
  prefill:
    <<: *server
    command:
      - vllm
      - serve
      - ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --shutdown-timeout=60
      - --kv-transfer-config
      - >-
        {"kv_connector": "PitonConnector", "kv_role": "kv_producer",
        "kv_connector_extra_config": {"host": "0.0.0.0"}}

  decode:
    <<: *server
    command:
      - vllm
      - serve
      - ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --shutdown-timeout=60
      - --kv-transfer-config
      - >-
        {"kv_connector": "PitonConnector", "kv_role": "kv_consumer",
        "kv_load_failure_policy": "recompute"}

  proxy:
    <<: *service
    command:
      - piton
      - proxy
      - --host=0.0.0.0
      - --prefill=dns+http://prefill:8000
      - --decode=dns+http://decode:8000
      - --shutdown-timeout=60
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    # So that the proxy stops first, and its open requests still have their servers.
    depends_on: [prefill, decode]
    mem_limit: 512m
    stop_grace_period: 70s

volumes:
  home:
