# Redis's part of scripts/broker. It answers a write only once that is on disk.
# Its first port is plain, and the next has TLS.

version=8.8.0
[ "$name" != redis7 ] || version=7.2.8
title="Redis $version" prefix=$cache/redis-$version

install() { [ -x "$prefix/bin/redis-server" ] || install_from_conda "redis-server=$version"; }

configure() {
  "$prefix/bin/openssl" req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=localhost \
    -addext subjectAltName=IP:127.0.0.1 -keyout "$state/key.pem" -out "$state/cert.pem" 2>/dev/null
  cat >"$state/redis.conf" <<CONF
bind 127.0.0.1
port $port
tls-port $((port + 1))
tls-cert-file cert.pem
tls-key-file key.pem
tls-auth-clients no
pidfile pid
set-proc-title no
appendonly yes
appendfsync always
save ""
maxmemory-policy noeviction
CONF
  echo "redis://127.0.0.1:$port" >"$state/url"
  echo "rediss://127.0.0.1:$((port + 1))" >"$state/tls-url"
}

enter() { :; }

launch() { exec_apart "$prefix/bin/redis-server" redis.conf; }

is_up() { grep -qs 'Ready to accept connections' server.log; }

about() { :; }

ctl() { exec "$prefix/bin/redis-cli" -p "$port" "$@"; }
