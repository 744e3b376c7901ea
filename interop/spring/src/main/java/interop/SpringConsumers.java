package interop;

import java.util.List;
import java.util.function.Consumer;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.rabbit.annotation.Exchange;
import org.springframework.amqp.rabbit.annotation.QueueBinding;
import org.springframework.amqp.rabbit.annotation.RabbitListener;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.retry.MessageRecoverer;
import org.springframework.amqp.rabbit.retry.RepublishMessageRecoverer;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.annotation.Bean;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.annotation.RetryableTopic;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.retry.annotation.Backoff;
import org.springframework.util.backoff.FixedBackOff;

/** Five Spring consumers, each with its framework's own dead-lettering, and two orders for each. */
@SpringBootApplication
public class SpringConsumers {
    public static void main(String[] args) throws Exception {
        Bank.exitOnFailure();
        var context = SpringApplication.run(SpringConsumers.class, args);
        String prefix = context.getEnvironment().getRequiredProperty("prefix");
        @SuppressWarnings("unchecked") // The Kafka binder makes bytes the default for the whole application.
        KafkaTemplate<byte[], byte[]> kafka = context.getBean("kafkaTemplate", KafkaTemplate.class);
        var rabbit = context.getBean(RabbitTemplate.class);
        for (String order : List.of("order-1", "order-2")) {
            for (String topic : List.of("-plain", "-retryable", "-stream")) {
                kafka.send(prefix + topic, "customer-7".getBytes(), order.getBytes()).get();
            }
            rabbit.convertAndSend(prefix + "-amqp", "eu.created", order);
            rabbit.convertAndSend(prefix + "-stream", "eu.created", order);
        }
        System.out.println("ready");
        Bank.takeRepairs();
        System.exit(0);
    }

    @KafkaListener(topics = "${prefix}-plain", groupId = "${prefix}-plain-billing")
    void plain(String order) {
        Bank.charge("spring-kafka", order);
    }

    @Bean
    static DefaultErrorHandler recoverer(KafkaTemplate<?, ?> template) {
        return new DefaultErrorHandler(new DeadLetterPublishingRecoverer(template), new FixedBackOff(10, 1));
    }

    @RetryableTopic(attempts = "3", backoff = @Backoff(100), kafkaTemplate = "kafkaTemplate", autoStartDltHandler = "false")
    @KafkaListener(topics = "${prefix}-retryable", groupId = "${prefix}-retryable-billing")
    void retryable(String order) {
        Bank.charge("spring-kafka-retryable", order);
    }

    @RabbitListener(bindings = @QueueBinding(
            value = @org.springframework.amqp.rabbit.annotation.Queue("${prefix}-amqp.billing"),
            exchange = @Exchange(name = "${prefix}-amqp", type = "topic"),
            key = "eu.*"))
    void amqp(String order) {
        Bank.charge("spring-amqp", order);
    }

    @Bean
    static Queue errors(@Value("${prefix}") String prefix) {
        return new Queue(prefix + "-errors");
    }

    @Bean
    static MessageRecoverer republisher(RabbitTemplate template, Queue errors) {
        return new RepublishMessageRecoverer(template, "", errors.getName());
    }

    @Bean
    Consumer<String> streamKafka() {
        return order -> Bank.charge("spring-cloud-stream-kafka", order);
    }

    @Bean
    Consumer<String> streamRabbit() {
        return order -> Bank.charge("spring-cloud-stream-rabbit", order);
    }
}
