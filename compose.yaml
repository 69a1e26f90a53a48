# `docker compose up` starts a server and two simulators that feed it. Watch them at http://127.0.0.1:8000.
services:
  server:
    build: .
    # No token, so the port is published on this machine only. The simulators call it by its service name.
    command: [serve, --host, 0.0.0.0, --store, /data/tdserve.db, --no-auth, --allow-host, server]
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - data:/data
    stop_grace_period: 15s
    restart: unless-stopped

  chain: &simulator
    build: .
    command: [simulate, chain, --set, eta=auto, --steps, "0"]
    environment:
      TDSERVE_URL: http://server:8000
    depends_on:
      server: {condition: service_healthy}
    healthcheck: {disable: true}  # the image's check is for a server

  star:
    <<: *simulator
    command: [simulate, star, --algorithm, ntd, --reward, --steps, "0"]

volumes:
  data:
