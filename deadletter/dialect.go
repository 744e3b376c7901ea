package deadletter

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Reader reads the dead-letter headers of one framework. Its functions may be
// called concurrently, with anything that a producer can send. One that panics
// leaves the letter's reason unknown.
type Reader struct {
	Dialect Dialect
	// Owns matches the headers that record a failure or count retries. A replay strips them.
	Owns func(header string) bool
	// Read is called for a message with at least one such header, and must not
	// change it. found is false if the framework did not park it after all.
	Read func(message Envelope) (failure Failure, found bool)

	// stamps is set for a framework whose dead letters have the time of the failure as their timestamp.
	stamps bool
}

// Failure is what a framework's headers say. Zero means unknown.
type Failure struct {
	// Reason defaults to Rejected.
	Reason Reason
	// Origin needs Queue for a replay to reach only the consumer that failed.
	// Without it, the replay goes to Exchange with the first of RoutingKeys, or to Topic.
	Origin   Origin
	Error    Error
	Attempts Count
	At       time.Time
}

var builtIn = []Reader{
	watermill, springKafka, springAMQP, cloudStreamRabbit, cloudStreamKafka, kafkaConnect, kafkaStreams, massTransit, nServiceBus,
}

var (
	registering sync.Mutex
	registered  atomic.Pointer[[]Reader]
)

func readers() []Reader {
	if all := registered.Load(); all != nil {
		return *all
	}
	return builtIn
}

// Register teaches [Read] a dialect, for the life of the process. Where nothing
// shows which of two dialects wrote last, the one that was registered later wins.
func Register(reader Reader) error {
	if reader.Dialect == "" || reader.Owns == nil || reader.Read == nil {
		return errors.New("a Reader needs a Dialect, Owns and Read")
	}
	registering.Lock()
	defer registering.Unlock()
	if slices.Contains([]Dialect{DialectTailrace, DialectRabbitMQ, DialectUnknown}, reader.Dialect) ||
		slices.ContainsFunc(readers(), func(r Reader) bool { return r.Dialect == reader.Dialect }) {
		return fmt.Errorf("the dialect %q exists already", reader.Dialect)
	}
	registered.Store(new(slices.Concat(readers(), []Reader{reader})))
	return nil
}

// finding is a failure that one reader found on a message.
type finding struct {
	Failure
	reader *Reader
	// owned holds the indexes of the reader's headers, in order.
	owned []int
}

// find takes the indexes of the headers that may be a framework's.
func (r *Reader) find(message *Envelope, others []int) (f finding, found bool) {
	defer func() {
		if recover() != nil {
			f.Failure, found = Failure{Reason: Unknown}, len(f.owned) > 0
		}
	}()
	f.reader = r
	for _, i := range others {
		if r.Owns(message.Headers[i].Name) {
			f.owned = append(f.owned, i)
		}
	}
	if len(f.owned) == 0 {
		return f, false
	}
	f.Failure, found = r.Read(*message)
	f.normalize()
	return f, found
}

// normalize fills in defaults, and drops what no letter may hold.
func (f *Failure) normalize() {
	f.Reason, _ = ParseReason(string(cmp.Or(f.Reason, Rejected)))
	f.Attempts = min(max(f.Attempts, 0), maxCounterValue)
	if f.At = f.At.UTC(); !printable(f.At) {
		f.At = time.Time{}
	}
	if origin := &f.Origin; origin.Queue == "" {
		origin.Queue = cmp.Or(origin.Exchange, origin.Topic)
		origin.TopicOnly = origin.Queue != ""
	}
}

func (f *finding) event() Event {
	return Event{Kind: EventDeath, At: f.At, Queue: f.Origin.Queue, Reason: f.Reason, Count: 1, Error: f.Error.Message}
}
