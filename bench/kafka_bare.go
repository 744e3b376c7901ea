package main

import (
	"context"
	"crypto/rand"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tailrace-go/tailrace/brokers"
)

// These entrants are franz-go by hand, with no features. Its defaults are acks=all, idempotence and Snappy.

func kafkaCopy(record *kgo.Record, topic string) *kgo.Record {
	return &kgo.Record{Topic: topic, Key: record.Key, Value: record.Value, Headers: record.Headers}
}

// runBareKafka is one member of a group, with a pool of workers and pipelined copies that hold none of them.
func (t *trial) runBareKafka(_ *brokers.Broker, topic string) float64 {
	const pollRecords = 2000
	ctx, stop := context.WithCancel(context.Background())
	retries, target := topic+".retry.short", topic+".dlq"
	if t.flaky {
		target = retries
	}
	client := kafkaClient(kgo.ConsumerGroup(rand.Text()), kgo.ConsumeTopics(topic, retries), kgo.AutoCommitMarks(), kgo.Dialer(fetchClock{t}.DialContext))
	type job struct {
		record *kgo.Record
		poll   *sync.WaitGroup
	}
	jobs := make(chan job, pollRecords)
	var running sync.WaitGroup
	for range *workers {
		go func() {
			for j := range jobs {
				if t.handle(string(j.record.Headers[0].Value)) == nil {
					j.poll.Done()
					continue
				}
				client.Produce(context.Background(), kafkaCopy(j.record, target), func(_ *kgo.Record, err error) {
					must(err)
					if j.poll.Done(); t.poison {
						t.count()
					}
				})
			}
		}()
	}
	running.Go(func() {
		for earlier := new(sync.WaitGroup); ctx.Err() == nil; {
			records, poll := client.PollRecords(ctx, pollRecords).Records(), new(sync.WaitGroup)
			poll.Add(len(records))
			for _, record := range records {
				if record.Topic == retries {
					time.AfterFunc(time.Until(record.Timestamp.Add(retryWait)), func() { jobs <- job{record, poll} })
				} else {
					jobs <- job{record, poll}
				}
			}
			// A poll is committed once it and all earlier ones are finished.
			before := earlier
			poll.Go(before.Wait)
			earlier = poll
			running.Go(func() {
				poll.Wait()
				client.MarkCommitRecords(records...)
			})
		}
	})
	rate := t.rate()
	stop()
	running.Wait()
	close(jobs)
	client.Close()
	return rate
}

func (p publishLoad) bareKafkaRate(topic string) float64 {
	client := kafkaClient(kgo.ProducerLinger(0))
	defer client.Close()
	return p.rate(func(n int) { must(client.ProduceSync(context.Background(), kafkaRecords(topic, n)...).FirstErr()) })
}

// bareKafkaRead passes n records of a topic to visit.
func bareKafkaRead(topic string, n int, visit func(*kgo.Client, *kgo.Record)) (seen int) {
	client := kafkaClient(kgo.ConsumeTopics(topic))
	defer client.Close()
	for seen < n {
		fetches := client.PollFetches(context.Background())
		must(fetches.Err())
		fetches.EachRecord(func(record *kgo.Record) { visit(client, record) })
		seen += fetches.NumRecords()
	}
	must(client.Flush(context.Background()))
	return seen
}

// bareKafkaLetterRates receives every letter and reads none, and then writes each as it is, with pipelined confirms.
func bareKafkaLetterRates(broker *brokers.Broker, topic string) letterRates {
	n, target := parkBacklog(broker, topic), topic+".replay"
	each := func(visit func(*kgo.Client, *kgo.Record)) func() int {
		return func() int { return bareKafkaRead(topic+".dlq", n, visit) }
	}
	return timeLetters(n, each(func(*kgo.Client, *kgo.Record) {}), each(func(client *kgo.Client, record *kgo.Record) {
		client.Produce(context.Background(), kafkaCopy(record, target), func(_ *kgo.Record, err error) { must(err) })
	}))
}
