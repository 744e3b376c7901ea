package rabbitmq

import (
	"context"
	"fmt"
	"io"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
)

var _ driver.Examiner = (*rabbit)(nil)

func (r *rabbit) Examine(ctx context.Context) ([]driver.Finding, error) {
	host, err := r.readAll(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot read the topology: %w", err)
	}
	// The API's count of consumers lags, and is absent where statistics are off.
	return administer(ctx, r.consuming, func(a *admin) ([]driver.Finding, error) {
		for i := range host.Queues {
			q := &host.Queues[i]
			if role := host.Role(q); role != vhost.Parking && role != vhost.Delay || host.Settings(q.Name).Has(vhost.Expires) {
				continue
			}
			count, err := a.consumers(q.Name)
			if err != nil && !hasCode(err, amqp.NotFound) && !hasCode(err, amqp.AccessRefused) {
				return nil, err
			}
			q.Consumers = count
		}
		return host.Examine(), nil
	})
}

// ExamineDefinitions finds the holes in the failure paths of a definitions file, as
// RabbitMQ exports it, with no broker. virtualHost picks one of the file's, or names
// that of an export which does not say; if it is empty, all are examined.
func ExamineDefinitions(file io.Reader, virtualHost string) (findings []driver.Finding, err error) {
	hosts, err := vhost.Read(file, virtualHost)
	for _, host := range hosts {
		for _, finding := range host.Examine() {
			if len(hosts) > 1 {
				finding.Subject += " in " + host.Name
			}
			findings = append(findings, finding)
		}
	}
	return findings, err
}
