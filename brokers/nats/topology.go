package nats

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// Version 1 of the metadata on Tailrace's streams and consumers.
const (
	metaVersion = "tailrace.version"
	metaRole    = "tailrace.role"
	metaName    = "tailrace.name"
	// These are on a subscription's retry stream.
	metaStream  = "tailrace.stream"
	metaSubject = "tailrace.subject"
	metaParksIn = "tailrace.parks-in"
	metaPaused  = "tailrace.paused"
)

type role string

const (
	roleTopic   role = "topic"
	roleRetry   role = "retry"
	roleParking role = "parking"
	roleJournal role = "journal"
)

// The consumers of a retry stream.
const (
	dueConsumer   = "due"
	drainConsumer = "drain"
)

const (
	codeReplicasNotSupported jetstream.ErrorCode = 10074
	// maxPulls is how many requests may wait at a consumer. A replica has up to six.
	maxPulls = 4096
)

func roleOf(info *jetstream.StreamInfo) role { return role(info.Config.Metadata[metaRole]) }

func blueprint(r role, name, streamName string, subjects ...string) jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name: streamName, Subjects: subjects, Storage: jetstream.FileStorage,
		// An account's limits then refuse new messages, and drop none that are stored.
		Discard:  jetstream.DiscardNew,
		Metadata: map[string]string{metaVersion: "1", metaRole: string(r), metaName: name},
	}
}

// topicBlueprint has the server delete each message once every consumer has acknowledged it.
func topicBlueprint(topic string) jetstream.StreamConfig {
	config := blueprint(roleTopic, topic, token(topic), topicSubject(topic))
	config.Retention = jetstream.InterestPolicy
	return config
}

func parkingBlueprint(queue string) jetstream.StreamConfig {
	return blueprint(roleParking, queue, token(queue), parkedSubject(queue))
}

// retryBlueprint has the server move each retry to the due subject at its time. Schedules rule out DiscardNew.
func retryBlueprint(sub driver.Subscription, topic place) jetstream.StreamConfig {
	config := blueprint(roleRetry, sub.Queue, retryStream(sub.Queue), dueSubject(sub.Queue), waitSubject(sub.Queue, "*"))
	config.Retention, config.Discard = jetstream.WorkQueuePolicy, jetstream.DiscardOld
	config.AllowMsgSchedules, config.AllowRollup = true, true
	config.Metadata[metaStream], config.Metadata[metaSubject], config.Metadata[metaParksIn] = topic.name(), topic.subject, sub.DeadLetterQueue
	return config
}

func journalBlueprint() jetstream.StreamConfig {
	config := blueprint(roleJournal, journalStream, journalStream, ownSubjects+"journal.*", ownSubjects+"hold.*")
	config.Discard, config.MaxAge, config.MaxMsgsPerSubject = jetstream.DiscardOld, 24*time.Hour, 50_000
	config.AllowMsgTTL, config.AllowRollup = true, true
	return config
}

func (l *link) consumerBlueprint(name, subject string) jetstream.ConsumerConfig {
	return jetstream.ConsumerConfig{
		Durable: name, FilterSubject: subject, AckPolicy: jetstream.AckExplicitPolicy, AckWait: l.config.AckWait,
		MaxDeliver: -1, MaxAckPending: -1, MaxWaiting: maxPulls, // Each replica's window is the bound.
		Metadata: map[string]string{metaVersion: "1"},
	}
}

// ensureStream uses a stream that exists as it is.
func (l *link) ensureStream(ctx context.Context, config jetstream.StreamConfig) (jetstream.Stream, error) {
	stream, err := l.js.Stream(ctx, config.Name)
	if !errors.Is(err, jetstream.ErrStreamNotFound) {
		return stream, err
	}
	if config.Replicas = l.config.Replicas; config.Replicas == 0 && l.conn.ConnectedClusterName() != "" {
		config.Replicas = 3
	}
	stream, err = l.js.CreateStream(ctx, config)
	if l.config.Replicas == 0 && hasCode(err, codeReplicasNotSupported) { // A leaf node has a cluster's name, too.
		config.Replicas = 1
		stream, err = l.js.CreateStream(ctx, config)
	}
	if errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
		return l.js.Stream(ctx, config.Name)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot create the stream %q: %w", config.Name, err)
	}
	return stream, nil
}

func ensureConsumer(ctx context.Context, stream jetstream.Stream, config jetstream.ConsumerConfig) (*jetstream.ConsumerInfo, error) {
	consumer, err := stream.Consumer(ctx, config.Durable)
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		if consumer, err = stream.CreateConsumer(ctx, config); errors.Is(err, jetstream.ErrConsumerExists) {
			consumer, err = stream.Consumer(ctx, config.Durable)
		}
	}
	if err == nil {
		err = checkConsumer(&consumer.CachedInfo().Config, config.FilterSubject)
	}
	if errors.Is(err, jetstream.ErrNotPullConsumer) {
		err = errors.New("it is a push consumer; drain and delete it, or give the route another Queue")
	}
	if err != nil {
		return nil, fmt.Errorf("the consumer %q of the stream %q: %w", config.Durable, stream.CachedInfo().Config.Name, err)
	}
	return consumer.CachedInfo(), nil
}

func checkConsumer(config *jetstream.ConsumerConfig, subject string) error {
	switch {
	case config.AckPolicy != jetstream.AckExplicitPolicy:
		return errors.New("it does not acknowledge messages one by one; give the route another Queue")
	case config.HeadersOnly:
		return errors.New("it delivers no payloads; give the route another Queue")
	case len(config.PriorityGroups) > 0:
		return errors.New("it has priority groups; give the route another Queue")
	case !receives(config, subject):
		return fmt.Errorf("it does not receive %q; give the route another Queue", subject)
	}
	return nil
}

func receives(config *jetstream.ConsumerConfig, subject string) bool {
	if len(config.FilterSubjects) > 0 {
		return anyCovers(config.FilterSubjects, subject)
	}
	return covers(cmp.Or(config.FilterSubject, ">"), subject)
}

// place is a subject in a stream.
type place struct {
	stream  jetstream.Stream
	subject string
}

func (p place) info() *jetstream.StreamInfo { return p.stream.CachedInfo() }
func (p place) name() string                { return p.info().Config.Name }

// findTopic fails with jetstream.ErrStreamNotFound if no stream holds the topic. A parking queue is a topic too.
func (l *link) findTopic(ctx context.Context, topic string) (place, error) {
	subject := topicSubject(topic)
	stream, err := l.js.Stream(ctx, token(topic))
	switch {
	case err == nil && roleOf(stream.CachedInfo()) == roleParking:
		return place{stream, parkedSubject(topic)}, nil
	case err == nil && anyCovers(stream.CachedInfo().Config.Subjects, subject):
		return place{stream, subject}, nil
	case err != nil && !errors.Is(err, jetstream.ErrStreamNotFound):
		return place{}, err
	}
	name, err := l.js.StreamNameBySubject(ctx, subject)
	if err != nil {
		return place{}, err
	}
	if stream, err = l.js.Stream(ctx, name); err != nil {
		return place{}, err
	}
	if !anyCovers(stream.CachedInfo().Config.Subjects, subject) {
		return place{}, fmt.Errorf("the stream %q holds only a part of %q; a route reads one stream", name, subject)
	}
	return place{stream, subject}, nil
}

// findParking is findTopic for a place to store letters. A stream that takes the name in
// only by a wildcard is none: its other consumers would get them, and its limits drop them.
func (l *link) findParking(ctx context.Context, queue string) (place, error) {
	found, err := l.findTopic(ctx, queue)
	if err == nil && (hasWildcard(found.subject) || !slices.Contains(found.info().Config.Subjects, found.subject)) ||
		err != nil && hasWildcard(queue) && ctx.Err() == nil {
		return place{}, jetstream.ErrStreamNotFound
	}
	return found, err
}

// ensure creates the stream that find has missed.
func (l *link) ensure(ctx context.Context, found place, err error, config jetstream.StreamConfig) (place, error) {
	if !errors.Is(err, jetstream.ErrStreamNotFound) {
		return found, err
	}
	stream, err := l.ensureStream(ctx, config)
	if err != nil {
		return place{}, err
	}
	if !anyCovers(stream.CachedInfo().Config.Subjects, config.Subjects[0]) {
		return place{}, fmt.Errorf("the stream %q exists, but does not hold the subject %q", config.Name, config.Subjects[0])
	}
	return place{stream, config.Subjects[0]}, nil
}

func (l *link) ensureParking(ctx context.Context, queue string) (place, error) {
	found, err := l.findParking(ctx, queue)
	return l.ensure(ctx, found, err, parkingBlueprint(queue))
}

// findLetters is findParking for reading, where a subject of anyone's stream will do, unless it holds work.
func (l *link) findLetters(ctx context.Context, queue string) (place, error) {
	found, err := l.findTopic(ctx, queue)
	missing := errors.Is(err, jetstream.ErrStreamNotFound)
	if err != nil && !missing {
		return place{}, err
	}
	if !missing && (roleOf(found.info()) == roleParking || deadletter.IsParkingName(queue)) {
		return found, nil
	}
	_, err = l.findSubscription(ctx, queue)
	switch {
	case err == nil:
		return place{}, driver.NotParkingError(queue)
	case missing || !errors.Is(err, driver.ErrQueueNotFound):
		return place{}, err
	}
	consumers, err := consumersOf(ctx, found)
	if slices.ContainsFunc(consumers, func(c *jetstream.ConsumerInfo) bool { return c.Config.Metadata[metaVersion] != "" }) {
		return place{}, driver.NotParkingError(queue)
	}
	return found, err
}

// consumersOf lists the consumers that receive a place's messages.
func consumersOf(ctx context.Context, p place) (consumers []*jetstream.ConsumerInfo, err error) {
	list := p.stream.ListConsumers(ctx)
	for consumer := range list.Info() {
		if receives(&consumer.Config, p.subject) {
			consumers = append(consumers, consumer)
		}
	}
	return consumers, list.Err()
}

// subscription is what a retry stream says of its own.
type subscription struct{ *jetstream.StreamInfo }

func (s subscription) queue() string       { return s.Config.Metadata[metaName] }
func (s subscription) topicStream() string { return s.Config.Metadata[metaStream] }
func (s subscription) subject() string     { return s.Config.Metadata[metaSubject] }
func (s subscription) parksIn() string     { return s.Config.Metadata[metaParksIn] }

func (l *link) findSubscription(ctx context.Context, queue string) (subscription, error) {
	stream, err := l.js.Stream(ctx, retryStream(queue))
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return subscription{}, notFound(queue)
	} else if err != nil {
		return subscription{}, err
	}
	return subscription{stream.CachedInfo()}, nil
}

// consumer wraps ErrQueueNotFound if it, or its stream, is missing.
func (l *link) consumer(ctx context.Context, stream, name string) (*jetstream.ConsumerInfo, error) {
	consumer, err := l.js.Consumer(ctx, stream, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) || errors.Is(err, jetstream.ErrConsumerNotFound) {
		return nil, fmt.Errorf("%w: the stream %q has no consumer %q", driver.ErrQueueNotFound, stream, name)
	} else if err != nil {
		return nil, err
	}
	return consumer.CachedInfo(), nil
}
