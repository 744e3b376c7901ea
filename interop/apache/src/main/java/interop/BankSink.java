package interop;

import java.util.Collection;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.sink.SinkConnector;
import org.apache.kafka.connect.sink.SinkRecord;
import org.apache.kafka.connect.sink.SinkTask;

/** A Connect sink that reports the orders that the bank declines. */
public class BankSink extends SinkConnector {
    @Override public String version() { return "0"; }
    @Override public void start(Map<String, String> settings) {}
    @Override public void stop() {}
    @Override public ConfigDef config() { return new ConfigDef(); }
    @Override public Class<? extends Task> taskClass() { return Charge.class; }
    @Override public List<Map<String, String>> taskConfigs(int most) { return List.of(Map.of()); }

    public static class Charge extends SinkTask {
        @Override public String version() { return "0"; }
        @Override public void start(Map<String, String> settings) {}
        @Override public void stop() {}

        @Override
        public void put(Collection<SinkRecord> records) {
            for (SinkRecord record : records) {
                try {
                    Bank.charge("kafka-connect", (String) record.value());
                } catch (IllegalStateException declined) {
                    context.errantRecordReporter().report(record, declined);
                }
            }
        }
    }
}
