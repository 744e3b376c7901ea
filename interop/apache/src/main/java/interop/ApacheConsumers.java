package interop;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.serialization.StringSerializer;
import org.apache.kafka.connect.cli.ConnectStandalone;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.errors.LogAndContinueProcessingExceptionHandler;
import org.apache.kafka.streams.kstream.Consumed;

/** A standalone Connect worker and a Streams application, and two orders for each. Its files go in the working directory. */
public class ApacheConsumers {
    public static void main(String[] args) throws Exception {
        Bank.exitOnFailure();
        String prefix = args[0], servers = args[1];
        Map<String, Object> settings = Map.of("bootstrap.servers", servers);
        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            for (String order : List.of("order-1", "order-2")) {
                producer.send(new ProducerRecord<>(prefix + "-connect", "customer-7", order)).get();
                producer.send(new ProducerRecord<>(prefix + "-streams", "customer-7", order)).get();
            }
        }
        startStreams(prefix + "-streams", servers);
        startConnect(prefix + "-connect", servers);
        System.out.println("ready");
        Bank.takeRepairs();
        System.exit(0);
    }

    private static void startStreams(String topic, String servers) {
        var builder = new StreamsBuilder();
        builder.stream(topic, Consumed.with(Serdes.String(), Serdes.String()))
                .foreach((key, order) -> Bank.charge("kafka-streams", order));
        new KafkaStreams(builder.build(), new StreamsConfig(Map.of(
                "application.id", topic + "-billing",
                "bootstrap.servers", servers,
                "state.dir", "state",
                "processing.exception.handler", LogAndContinueProcessingExceptionHandler.class,
                "errors.dead.letter.queue.topic.name", topic + "-failures"))).start();
    }

    private static void startConnect(String topic, String servers) throws Exception {
        Path worker = Files.writeString(Path.of("worker.properties"), """
                bootstrap.servers=%s
                listeners=http://127.0.0.1:0
                plugin.discovery=service_load
                offset.storage.file.filename=offsets
                key.converter=org.apache.kafka.connect.storage.StringConverter
                value.converter=org.apache.kafka.connect.storage.StringConverter
                """.formatted(servers));
        Path sink = Files.writeString(Path.of("sink.properties"), """
                name=%1$s-sink
                connector.class=interop.BankSink
                topics=%1$s
                errors.tolerance=all
                errors.deadletterqueue.topic.name=%1$s-failures
                errors.deadletterqueue.topic.replication.factor=1
                errors.deadletterqueue.context.headers.enable=true
                """.formatted(topic));
        new Thread(() -> ConnectStandalone.main(new String[] {worker.toString(), sink.toString()})).start();
    }
}
