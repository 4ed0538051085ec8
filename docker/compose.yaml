# VLLM_API_KEY=secret docker compose -f docker/compose.yaml --profile gpu up    (or --profile cpu)
name: vllm-aici

x-server: &server
  environment:
    VLLM_API_KEY: ${VLLM_API_KEY:?set VLLM_API_KEY to the key that clients must send}
    HF_TOKEN:
  ports: ["127.0.0.1:8000:8000"]
  # Downloaded models, and uploaded controllers with their tags.
  volumes: ["home:/home/aici"]
  shm_size: 4gb
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

services:
  gpu:
    <<: *server
    profiles: [gpu]
    build: { context: .., dockerfile: docker/Dockerfile, target: gpu }
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  cpu:
    <<: *server
    profiles: [cpu]
    build: { context: .., dockerfile: docker/Dockerfile, target: cpu }
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --dtype=float32
      - --max-model-len=2048
      - --kv-cache-memory-bytes=1500000000

volumes:
  home:
