# Kafka's part of scripts/broker: one KRaft node. Its first port is plain and
# unrestricted. The next has TLS and SASL, for the users admin and app, whose
# password is "secret"; app may do only what ACLs allow. The fourth sends its
# clients on to the fifth, where a test can put a proxy.

version=4.3.1
title="Kafka $version" prefix=$cache/kafka-$version

install() {
  command -v java >/dev/null && command -v keytool >/dev/null || die "Kafka needs Java 17 or later: install a JDK, then run this again"
  [ ! -f "$prefix/installed" ] || return 0
  command -v mvn >/dev/null || die "Kafka comes from Maven Central: install Maven (mvn), then run this again"
  echo "installing $title into $prefix" >&2
  mvn --quiet --batch-mode --file "$checkout/scripts/lib/kafka-pom.xml" -Dkafka.version=$version -DoutputDirectory="$prefix" \
    org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies >&2 || die "could not install $title from Maven Central"
  : >"$prefix/installed"
}

configure() {
  local keystore=(-keystore "$state/keystore.p12" -storepass secret -alias kafka)
  keytool -genkeypair "${keystore[@]}" -keyalg EC -validity 365 -dname CN=localhost -ext SAN=IP:127.0.0.1 2>/dev/null
  keytool -exportcert -rfc "${keystore[@]}" >"$state/cert.pem"
  cat >"$state/server.properties" <<CONF
process.roles=broker,controller
node.id=1
log.dirs=$state/data
listeners=PLAINTEXT://127.0.0.1:$port,SECURE://127.0.0.1:$((port + 1)),CONTROLLER://127.0.0.1:$((port + 2)),PROXIED://127.0.0.1:$((port + 3))
advertised.listeners=PLAINTEXT://127.0.0.1:$port,SECURE://127.0.0.1:$((port + 1)),PROXIED://127.0.0.1:$((port + 4))
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SECURE:SASL_SSL,CONTROLLER:PLAINTEXT,PROXIED:PLAINTEXT
controller.listener.names=CONTROLLER
controller.quorum.voters=1@127.0.0.1:$((port + 2))
ssl.keystore.location=$state/keystore.p12
ssl.keystore.password=secret
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
listener.name.secure.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_admin="secret" user_app="secret";
listener.name.secure.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:admin
offsets.topic.replication.factor=1
offsets.topic.num.partitions=2
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
group.initial.rebalance.delay.ms=0
log.index.size.max.bytes=1048576
CONF
  java -XX:TieredStopAtLevel=1 -cp "$prefix/*" kafka.tools.StorageTool format --config "$state/server.properties" \
    --cluster-id dGFpbHJhY2UtdGVzdGluZw --add-scram 'SCRAM-SHA-512=[name=admin,password=secret]' >"$state/format.log" 2>&1 ||
    die "could not format Kafka's storage; see $state/format.log"
  echo "kafka://127.0.0.1:$port" >"$state/url"
}

enter() { :; }

launch() {
  # A stalled node that misses its own heartbeats for a session gives up all its partitions.
  # A restart must wait for a session to end, so only the first start has a long one.
  local session=9000
  [ -f pid ] || session=120000
  exec_apart sh -c 'echo $$ >pid && exec java "$@"' sh -Xmx1g -XX:+UseSerialGC \
    -Dorg.slf4j.simpleLogger.defaultLogLevel=warn -Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info \
    -cp "$prefix/*" kafka.Kafka server.properties --override broker.session.timeout.ms=$session
}

is_up() { grep -qs 'Kafka Server started' server.log; }

about() { :; }

ctl() { die "ctl is for RabbitMQ"; }
