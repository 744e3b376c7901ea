# PostgreSQL's part of scripts/broker. Its one port takes both plain and TLS connections.

version=18.6
title="PostgreSQL $version" prefix=$cache/postgres-$version

# PostgreSQL refuses to run as root, so root runs it as nobody. Where that user
# cannot reach the cache, the programs go to /var/cache; the data always goes to /var/tmp.
unprivileged=()
if [ "$(id -u)" = 0 ]; then
  command -v setpriv >/dev/null || die "$title does not run as root: run this as another user, or install setpriv (util-linux)"
  unprivileged=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups)
  "${unprivileged[@]}" test -x "$cache" || prefix=/var/cache/tailrace/postgres-$version
fi
as_server() { ${unprivileged[@]+"${unprivileged[@]}"} "$@"; }

install() { [ -x "$prefix/bin/postgres" ] || (umask 022 && install_from_conda "postgresql=$version"); }

configure() (
  local password
  password=$("$prefix/bin/openssl" rand -hex 12)
  if [ "$(id -u)" = 0 ]; then
    ln -sfn "$(mktemp -d /var/tmp/tailrace-postgres.XXXXXXXX)" "$state/home"
    chown nobody "$state/home/"
  else
    mkdir -p "$state/home"
  fi
  cd -P "$state/home"
  echo "$password" | as_server tee password >/dev/null
  as_server "$prefix/bin/initdb" --pgdata data --username tailrace --pwfile password --auth scram-sha-256 \
    --encoding UTF8 --locale C --no-sync >"$state/initdb.log" 2>&1 || die "could not create $title's data; see $state/initdb.log"
  as_server "$prefix/bin/openssl" req -x509 -newkey rsa:2048 -nodes -days 365 -subj /CN=localhost \
    -addext subjectAltName=IP:127.0.0.1 -keyout data/server.key -out data/server.crt 2>/dev/null
  cp data/server.crt "$state/cert.pem"
  as_server tee -a data/postgresql.conf >/dev/null <<CONF
listen_addresses = '127.0.0.1'
port = $port
unix_socket_directories = ''
ssl = on
max_connections = 500
shared_buffers = 256MB
dynamic_shared_memory_type = mmap
CONF
  echo "postgres://tailrace:$password@127.0.0.1:$port/postgres?sslmode=disable" >"$state/url"
  echo "postgres://tailrace:$password@127.0.0.1:$port/postgres?sslmode=verify-full&sslrootcert=$state/cert.pem" >"$state/tls-url"
)

enter() { :; }

launch() {
  cd -P home
  exec_apart sh -c 'echo $$ >"$0" && exec "$@"' "$state/pid" ${unprivileged[@]+"${unprivileged[@]}"} "$prefix/bin/postgres" -D data
}

is_up() { grep -qs 'ready to accept connections' server.log; }

about() { :; }

ctl() { exec "$prefix/bin/psql" "$(cat url)" "$@"; }

# Each session is a process. They die with the server, as in a power cut, and must be gone before it starts again.
kill_server() {
  local sessions session
  kill -STOP "$1"
  sessions=$(ps -A -o pid= -o ppid= | awk -v server="$1" '$2 == server { print $1 }')
  kill -9 "$1" $sessions 2>/dev/null || true
  for session in "$1" $sessions; do
    while ps -o stat= -p "$session" | grep -qv Z; do sleep 0.1; done
  done
  # The lock would name a process that init may not have reaped yet. Its last numbers name the shared memory.
  as_server ipcrm -m "$(awk 'NR == 7 { print $2 }' "$state/home/data/postmaster.pid")" 2>/dev/null || true
  (cd -P "$state/home" && as_server rm -f data/postmaster.pid)
}

remove_data() {
  [ ! -L "$state/home" ] || rm -rf "$(readlink "$state/home")"
  rm -rf "$state"
}
