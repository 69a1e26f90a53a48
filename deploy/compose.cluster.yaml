# Two nodes on PostgreSQL behind HAProxy, at http://127.0.0.1:8000. See docs/cluster.md.
name: tdserve-cluster

services:
  proxy:
    image: haproxy:2.6
    environment:
      LISTEN: 0.0.0.0:8000
      NODE_1: node1:8000
      NODE_2: node2:8000
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    depends_on:
      node1: {condition: service_healthy}
      node2: {condition: service_healthy}
    restart: unless-stopped

  node1: &node
    build: ..
    command: [serve, --store, "postgresql://tdserve@postgres/tdserve"]
    environment:
      TDSERVE_TOKEN: ${TDSERVE_TOKEN:?set it to the secret that clients will send}
      PGPASSWORD: &password ${POSTGRES_PASSWORD:?set it to a password for the database}
    depends_on:
      postgres: {condition: service_healthy}
    stop_grace_period: 15s
    restart: unless-stopped

  node2: *node

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: tdserve
      POSTGRES_PASSWORD: *password
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, tdserve]
      interval: 2s
      start_period: 1m
    restart: unless-stopped

volumes:
  database:
