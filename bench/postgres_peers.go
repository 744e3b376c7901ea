package main

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
)

// watermillSQL spreads one topic over several. watermill-sql handles a topic's
// messages one at a time, so that is its only way to run handlers at once.
type watermillSQL struct {
	*wsql.Publisher
	subscriber      *wsql.Subscriber
	shards, started int
}

// newWatermillSQL uses the schema with offsets, which acknowledges a whole batch in one row and deletes nothing.
func newWatermillSQL(pool *pgxpool.Pool, shards int) *watermillSQL {
	db := wsql.BeginnerFromPgx(pool)
	schema := wsql.DefaultPostgreSQLSchema{SubscribeBatchSize: prefetch(), GeneratePayloadType: func(string) string { return "BYTEA" }}
	w := &watermillSQL{
		Publisher: get(wsql.NewPublisher(db, wsql.PublisherConfig{SchemaAdapter: schema}, watermill.NopLogger{})),
		subscriber: get(wsql.NewSubscriber(db, wsql.SubscriberConfig{
			SchemaAdapter: schema, OffsetsAdapter: wsql.DefaultPostgreSQLOffsetsAdapter{}, PollInterval: 50 * time.Millisecond,
		}, watermill.NopLogger{})),
		shards: shards,
	}
	must(w.subscriber.SubscribeInitialize(postgresTopic + ".dlq"))
	for i := range shards {
		must(w.subscriber.SubscribeInitialize(fmt.Sprint(postgresTopic, i)))
	}
	return w
}

func (w *watermillSQL) Publish(topic string, messages ...*message.Message) error {
	if topic != postgresTopic {
		return w.Publisher.Publish(topic, messages...)
	}
	for i := range w.shards {
		if part := messages[i*len(messages)/w.shards : (i+1)*len(messages)/w.shards]; len(part) > 0 {
			must(w.Publisher.Publish(fmt.Sprint(topic, i), part...))
		}
	}
	return nil
}

func (w *watermillSQL) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	w.started++
	return w.subscriber.Subscribe(ctx, fmt.Sprint(topic, w.started-1))
}

func (w *watermillSQL) Close() error { return w.subscriber.Close() }

func runWatermillSQL(w workload, pool *pgxpool.Pool) float64 {
	shards, connections := *workers, *workers
	switch {
	case w.flaky: // It waits in place, so a short run shows its rate.
		w = w.atMost(20 * shards)
	case w.poison:
		connections *= 2
	case w.work == 0: // With nothing to wait for, fewer do better.
		shards, connections = 4, 4
	}
	t, peer := newTrial(w), newWatermillSQL(pool, shards)
	fill(peer, postgresTopic, t.messages)
	warmUp(pool, connections)
	return t.runStockRouter(peer, peer, postgresTopic, shards)
}

type riverJob struct {
	Name    string `json:"name"`
	Payload []byte `json:"payload"`
}

func (riverJob) Kind() string { return "bench" }

type riverWorker struct {
	river.WorkerDefaults[riverJob]
	trial *trial
}

func (w *riverWorker) Work(_ context.Context, job *river.Job[riverJob]) error {
	err := w.trial.handle(job.Args.Name)
	if w.trial.poison {
		return river.JobCancel(err)
	}
	return err
}

func (*riverWorker) NextRetry(*river.Job[riverJob]) time.Time { return time.Now().Add(retryWait) }

type riverQueue struct{ client *river.Client[pgx.Tx] }

func newRiverQueue(pool *pgxpool.Pool) riverQueue {
	get(get(rivermigrate.New(riverpgxv5.New(pool), &rivermigrate.Config{Logger: noLog})).Migrate(context.Background(), rivermigrate.DirectionUp, nil))
	return riverQueue{get(river.NewClient(riverpgxv5.New(pool), &river.Config{Logger: noLog}))}
}

func (q riverQueue) fill(n int) {
	jobs := make([]river.InsertManyParams, n)
	for i := range jobs {
		jobs[i].Args = riverJob{strconv.Itoa(i), noise(i, *payloadSize)}
	}
	if n == 1 {
		get(q.client.Insert(context.Background(), jobs[0].Args, nil))
	} else {
		get(q.client.InsertManyFast(context.Background(), jobs))
	}
}

// runRiver fetches as often as River allows.
func (t *trial) runRiver(pool *pgxpool.Pool) float64 {
	newRiverQueue(pool).fill(t.messages)
	warmUp(pool, 8)
	ctx, registered := context.Background(), river.NewWorkers()
	river.AddWorker(registered, &riverWorker{trial: t})
	client := get(river.NewClient(riverpgxv5.New(pool), &river.Config{
		Logger: noLog, Workers: registered, FetchCooldown: river.FetchCooldownMin, FetchPollInterval: river.FetchPollIntervalMin,
		Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: *workers}},
	}))
	parked, unsubscribe := client.SubscribeConfig(&river.SubscribeConfig{ChanSize: t.messages, Kinds: []river.EventKind{river.EventKindJobCancelled}})
	defer unsubscribe()
	go func() {
		for range parked {
			t.count()
		}
	}()
	must(client.Start(ctx))
	defer func() { must(client.Stop(ctx)) }()
	return t.rate()
}
