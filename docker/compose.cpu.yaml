# Without a GPU: docker compose -f compose.yaml -f compose.cpu.yaml up
services:
  fuseline:
    environment:
      FUSELINE_DEVICE: cpu
    deploy: !reset null
