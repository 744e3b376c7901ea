# RabbitMQ's part of scripts/broker.

version=4.2.5
[ "$name" != rabbitmq3 ] || version=3.10.8
title="RabbitMQ $version" prefix=$cache/rabbitmq-$version
# A cluster's nodes share the first one's cookie and port mapper.
seed=$state
[[ $name != rabbitmq-node? ]] || seed=${state%?}1

install() { [ -x "$prefix/lib/rabbitmq/sbin/rabbitmq-server" ] || install_from_conda "rabbitmq-server=$version"; }

configure() {
  [ "$seed" = "$state" ] || [ -f "$seed/port" ] || die "start rabbitmq-node1 first"
  "$prefix/bin/openssl" req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=localhost \
    -addext subjectAltName=IP:127.0.0.1 -keyout "$state/key.pem" -out "$state/cert.pem" 2>/dev/null
  cat >"$state/rabbitmq.conf" <<CONF
listeners.tcp.1 = 127.0.0.1:$port
listeners.ssl.1 = 127.0.0.1:$((port + 1))
ssl_options.cacertfile = $state/cert.pem
ssl_options.certfile = $state/cert.pem
ssl_options.keyfile = $state/key.pem
ssl_options.verify = verify_none
ssl_options.fail_if_no_peer_cert = false
management.tcp.ip = 127.0.0.1
management.tcp.port = $((port + 10000))
CONF
  if [ "$seed" != "$state" ]; then
    cat >>"$state/rabbitmq.conf" <<CONF
cluster_formation.peer_discovery_backend = classic_config
cluster_formation.classic_config.nodes.1 = rabbitmq-node1@localhost
cluster_formation.classic_config.nodes.2 = $name@localhost
CONF
  fi
  # Streams replicate by host name, which must stay on loopback too.
  printf '{host, {127,0,0,1}, ["localhost", "%s"]}.\n{lookup, [file]}.\n{hosts_file, ""}.\n' "$(hostname -s)" >"$state/inetrc"
  echo '[rabbitmq_management].' >"$state/plugins"
  : >"$state/env.conf"
  echo "amqp://guest:guest@127.0.0.1:$port/" >"$state/url"
  echo "amqps://guest:guest@127.0.0.1:$((port + 1))/" >"$state/tls-url"
  echo "http://guest:guest@127.0.0.1:$((port + 10000))" >"$state/management-url"
}

enter() {
  export HOME=$seed ERL_INETRC=$state/inetrc PATH=$prefix/lib/rabbitmq/sbin:$prefix/bin:$PATH
  export ERL_EPMD_ADDRESS=127.0.0.1 ERL_EPMD_PORT=$(($(cat "$seed/port") + 3)) RABBITMQ_DIST_PORT=$((port + 4))
  export RABBITMQ_NODENAME=$name@localhost RABBITMQ_PID_FILE=$state/pid
  export RABBITMQ_MNESIA_BASE=$state/data RABBITMQ_LOG_BASE=$state/log
  export RABBITMQ_CONFIG_FILE=$state/rabbitmq.conf RABBITMQ_CONF_ENV_FILE=$state/env.conf
  export RABBITMQ_ENABLED_PLUGINS_FILE=$state/plugins
  local loopback='-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}'
  # The +sbwt flags stop idle schedulers from spinning on a small machine.
  export RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="+sbwt none +sbwtdcpu none +sbwtdio none $loopback"
  # 3.10 reserves three file handles for each quorum queue, out of the 1,024 that its Erlang
  # build reports, and would accept no connection once there were about 300 queues.
  [ "$name" != rabbitmq3 ] || RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS+=' -rabbit file_handles_high_watermark 20000'
  export RABBITMQ_CTL_ERL_ARGS=$loopback
}

launch() {
  if [ "$seed" = "$state" ] && ! live_pid epmd.pid >/dev/null; then
    nohup "$prefix/lib/erlang/bin/epmd" >epmd.log 2>&1 &
    echo $! >epmd.pid
  fi
  exec_apart rabbitmq-server
}

is_up() { grep -qs 'completed with' server.log; }

about() { echo "; management UI at $(cat management-url)"; }

ctl() { exec_apart rabbitmqctl "$@"; }
