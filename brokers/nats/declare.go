package nats

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

func (c *client) Declare(ctx context.Context, sub driver.Subscription) (warnings []string, err error) {
	if err := sub.RefuseLimits("NATS"); err != nil {
		return nil, err
	}
	var findings []driver.Finding
	err = c.insist(ctx, func(ctx context.Context, l *link) (err error) {
		findings, err = l.declare(ctx, sub)
		return err
	})
	for _, finding := range findings {
		warnings = append(warnings, fmt.Sprintf("%s: %s; fix: %s", finding.Subject, finding.Problem, finding.Fix))
	}
	return warnings, err
}

func (l *link) declare(ctx context.Context, sub driver.Subscription) ([]driver.Finding, error) {
	if _, err := l.ensureStream(ctx, journalBlueprint()); err != nil {
		return nil, err
	}
	topic, err := l.findTopic(ctx, sub.Topic)
	if topic, err = l.ensure(ctx, topic, err, topicBlueprint(sub.Topic)); err != nil {
		return nil, err
	}
	if err := l.refuseOtherStream(ctx, sub.Queue, topic); err != nil {
		return nil, err
	}
	config := l.consumerBlueprint(token(sub.Queue), topic.subject)
	if l.config.SkipBacklog {
		config.DeliverPolicy = jetstream.DeliverNewPolicy
	}
	consumer, err := ensureConsumer(ctx, topic.stream, config)
	if err != nil {
		return nil, err
	}
	parking, err := l.ensureParking(ctx, sub.DeadLetterQueue)
	if err != nil {
		return nil, err
	}
	if parking.name() == topic.name() && receives(&consumer.Config, parking.subject) {
		return nil, fmt.Errorf("the subscription would receive its own letters from %q, which would loop", sub.DeadLetterQueue)
	}
	retries, err := l.ensureRetries(ctx, sub, topic)
	if err != nil {
		return nil, err
	}
	due, err := ensureConsumer(ctx, retries, l.consumerBlueprint(dueConsumer, dueSubject(sub.Queue)))
	if err != nil {
		return nil, err
	}
	findings := slices.Concat(examineStream(topic.info()), examineStream(retries.CachedInfo()), examineParking(parking.info()),
		examineConsumer(consumer), examineConsumer(due), examineSizes(topic.info(), parking.info()))
	return findings, l.probe(ctx, parking.subject, dueSubject(sub.Queue), waitSubject(sub.Queue, "probe"), journalSubject(sub.Queue))
}

// refuseOtherStream keeps two subscriptions from sharing a name, and so each other's messages.
func (l *link) refuseOtherStream(ctx context.Context, queue string, topic place) error {
	known, err := l.findSubscription(ctx, queue)
	if err == nil && known.topicStream() != topic.name() {
		if _, err = l.consumer(ctx, known.topicStream(), token(queue)); err == nil {
			return fmt.Errorf("the queue %q is already a consumer of the stream %q; choose another Group or Queue, or delete that consumer",
				queue, known.topicStream())
		}
	}
	if errors.Is(err, driver.ErrQueueNotFound) {
		return nil
	}
	return err
}

// ensureRetries also brings the description of the subscription up to date.
func (l *link) ensureRetries(ctx context.Context, sub driver.Subscription, topic place) (jetstream.Stream, error) {
	wanted := retryBlueprint(sub, topic)
	stream, err := l.ensureStream(ctx, wanted)
	if err != nil {
		return nil, err
	}
	return stream, l.annotate(ctx, stream.CachedInfo().Config, wanted.Metadata)
}

func (l *link) annotate(ctx context.Context, config jetstream.StreamConfig, metadata map[string]string) error {
	merged := map[string]string{}
	maps.Copy(merged, config.Metadata)
	if maps.Copy(merged, metadata); maps.Equal(merged, config.Metadata) {
		return nil
	}
	config.Metadata = merged
	_, err := l.js.UpdateStream(ctx, config)
	return err
}

// probe checks the right to publish to subjects, with messages that their streams must refuse.
func (l *link) probe(ctx context.Context, subjects ...string) error {
	errs := make([]error, len(subjects))
	l.exchange(ctx, errs, func(i int) *nats.Msg {
		return &nats.Msg{Subject: subjects[i], Header: nats.Header{jetstream.ExpectedStreamHeader: {"tailrace+probe"}}}
	})
	for i, err := range errs {
		if _, answered := errors.AsType[*jetstream.APIError](err); err != nil && !answered {
			return fmt.Errorf("cannot publish to %q: %w", subjects[i], err)
		}
	}
	return nil
}
