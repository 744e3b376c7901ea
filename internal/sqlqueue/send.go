package sqlqueue

import (
	"context"
	"fmt"
	"slices"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
)

// maxMessageBytes is RabbitMQ's largest default, and far below what a database refuses.
const maxMessageBytes = 128 << 20

// Send implements [driver.Driver]. The messages are stored all or none.
func (d *Driver) Send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) []error {
	if err := d.send(ctx, to, messages); err != nil {
		return driver.FailAll(len(messages), err)
	}
	return nil
}

func (d *Driver) send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) error {
	address := addressOf(to)
	if err := checkName(address.name); err != nil {
		return err
	}
	bodies, err := encode(to, messages)
	if err != nil {
		return err
	}
	access := writes
	if to.Kind == driver.ToParking {
		access = creates
	}
	var sent *insert
	if tx, ok := ctx.Value(txKey{}).(Runner); ok {
		sent, err = d.sendIn(ctx, tx, address, bodies)
	} else {
		sent, err = call(ctx, d.sender, access, func(db *session, sent **insert) error {
			*sent = db.insert(address, bodies)
			return nil
		})
	}
	switch {
	case err != nil && !isEmpty(err):
		return err
	case err == nil && sent.routed:
		return nil
	case to.Kind == driver.ToTopic:
		return driver.ErrNoSubscription
	case to.Kind == driver.ToParking:
		return driver.NotParkingError(address.name)
	default:
		return notFound(address.name, err)
	}
}

func encode(to driver.Destination, messages []deadletter.Envelope) ([]Body, error) {
	var delay int64
	if to.Delay > 0 {
		delay = to.Delay.Milliseconds() + 2 // The clock and the delay both round down.
	}
	bodies := make([]Body, len(messages))
	for i, message := range messages {
		payload := message.Payload
		message.Payload = nil
		envelope, err := message.MarshalJSON()
		if err != nil {
			return nil, err
		}
		bodies[i] = Body{envelope, payload, delay}
		// Only new messages are refused: whatever got in can be retried and parked.
		if size := bodies[i].Size(); to.Kind == driver.ToTopic && size > maxMessageBytes {
			return nil, fmt.Errorf("the message is %d bytes; the limit is %d", size, maxMessageBytes)
		}
	}
	return bodies, nil
}

type address struct {
	kind driver.DestinationKind
	name string
	// declared is set if a subscription names this parking queue as its own.
	declared bool
}

func addressOf(to driver.Destination) address {
	switch sub := to.Subscription; to.Kind {
	case driver.ToParking:
		return address{to.Kind, sub.DeadLetterQueue, sub.Queue != ""}
	case driver.ToQueue:
		return address{kind: to.Kind, name: sub.Queue}
	default:
		return address{kind: to.Kind, name: sub.Topic}
	}
}

var targets = map[driver.DestinationKind]string{
	driver.ToTopic:   `SELECT q.name, q.kind FROM tailrace_bindings b JOIN tailrace_queues q ON q.name = b.queue WHERE b.topic = $1`,
	driver.ToQueue:   `SELECT name, kind FROM tailrace_queues WHERE name = $1`,
	driver.ToParking: `SELECT name, kind FROM tailrace_queues WHERE name = $1 AND kind = 'parking'`,
}

// insert is what a transaction sends to one address.
type insert struct {
	address
	bodies []Body
	routed bool
}

func (s *session) insert(to address, bodies []Body) *insert {
	for _, pending := range s.inserts {
		if pending.address == to {
			pending.bodies = append(pending.bodies, bodies...)
			return pending
		}
	}
	pending := &insert{address: to, bodies: slices.Clip(bodies)}
	s.inserts = append(s.inserts, pending)
	return pending
}

func (s *session) addInserts() {
	for _, pending := range s.inserts {
		if pending.kind == driver.ToParking {
			s.ensureParking(pending.name, pending.declared)
		}
		s.add(s.dialect.Insert(targets[pending.kind], pending.name, pending.bodies, func(r Row) error {
			var queue string
			err := r.Scan(&queue)
			pending.routed, s.filled[queue] = true, true
			return err
		})...)
	}
	s.inserts = nil
}

// ensureParking creates a parking queue. One that a route parks in and another consumes is a parking queue.
func (s *session) ensureParking(name string, declared bool) {
	s.exec(`INSERT INTO tailrace_queues (name, kind) VALUES ($1, 'parking') ON CONFLICT DO NOTHING`, name)
	if declared {
		s.exec(`UPDATE tailrace_queues SET kind = 'parking' WHERE name = $1 AND kind <> 'parking'`, name)
	}
}
