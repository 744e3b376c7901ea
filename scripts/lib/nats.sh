# NATS's part of scripts/broker: one server with JetStream, open to anyone on loopback.

version=2.15.3
title="NATS $version" prefix=$cache/nats-$version

install() {
  [ ! -x "$prefix/nats-server" ] || return 0
  echo "building $title into $prefix" >&2
  GOBIN=$prefix go install "github.com/nats-io/nats-server/v2@v$version" >&2 || die "could not build $title"
}

configure() {
  cat >"$state/server.conf" <<CONF
listen: 127.0.0.1:$port
jetstream { store_dir: data }
CONF
  echo "nats://127.0.0.1:$port" >"$state/url"
}

enter() { :; }

launch() { exec_apart "$prefix/nats-server" --config server.conf --pid pid; }

is_up() { grep -qs 'Server is ready' server.log; }

about() { :; }

ctl() { die "ctl is for RabbitMQ"; }
