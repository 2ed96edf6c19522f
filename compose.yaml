# `docker compose up` serves the demo. For real work, copy .env.example to .env. See docs/server.md.
services:
  atoll:
    image: ${ATOLL_SERVER_IMAGE:-atoll-server}
    pull_policy: build
    build:
      context: .
      dockerfile: images/server.Dockerfile
      args:
        - BUILD_IMAGE
        - BASE_IMAGE
        - BINARY
    env_file:
      - path: .env
        required: false
    environment:
      ATOLL_PUBLIC_URL: ${ATOLL_PUBLIC_URL:-http://localhost:${ATOLL_PORT:-7878}}
    ports:
      - 127.0.0.1:${ATOLL_PORT:-7878}:7878
    volumes:
      - data:/data
      - home:/home/atoll
      # Whoever holds this is root on the host. The sandboxes never get it.
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
    init: true
    cap_drop: [ALL]
    # To read secrets that another user owns, give up root, and pass signals on.
    cap_add: [DAC_OVERRIDE, SETUID, SETGID, KILL]
    security_opt: [no-new-privileges:true]
    restart: unless-stopped
    # Agents get a minute to checkpoint.
    stop_grace_period: 90s
    healthcheck:
      test: [CMD, curl, -fs, --noproxy, "*", http://127.0.0.1:7878/healthz]
      interval: 30s
      timeout: 5s
      start_period: 1m
    logging:
      driver: json-file
      options: { max-size: 10m, max-file: "3" }

volumes:
  data:
  home:
