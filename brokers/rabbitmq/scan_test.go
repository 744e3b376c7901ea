package rabbitmq_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage"
)

func sortedLetters(t *testing.T, broker *brokers.Broker, queue string) []deadletter.Letter {
	t.Helper()
	letters := rig.Letters(t, broker, queue)
	slices.SortFunc(letters, func(a, b deadletter.Letter) int { return strings.Compare(a.MessageID, b.MessageID) })
	return letters
}

func TestTheBrokersFourReasons(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner := host.Dial(t)
		owner.Queue("dead", nil)
		owner.DeadLetterEachWay("dead")
		letters := sortedLetters(t, host.Open(t), "dead")
		rig.Equal(t, "letters", len(letters), 4)
		for _, letter := range letters {
			id, died := letter.MessageID, letter.LastFailedAt
			want := deadletter.Letter{
				ID: letter.ID, MessageID: id, Reason: deadletter.Reason(id), Dialect: deadletter.DialectRabbitMQ,
				Origin: deadletter.Origin{Queue: id, RoutingKeys: []string{id}}, FirstFailedAt: died, LastFailedAt: died,
				History: []deadletter.Event{{Kind: deadletter.EventDeath, At: died, Queue: id, Reason: deadletter.Reason(id), Count: 1}},
				Message: deadletter.Envelope{Payload: []byte(id), Properties: deadletter.Properties{MessageID: id, DeliveryMode: 2, RoutingKey: id}},
			}
			switch id {
			case "rejected":
				want.Attempts = 1
			case "expired":
				want.Message.Properties.Expiration = "1"
			}
			rig.Equal(t, id, letter, want)
			rig.Equal(t, id+" died just now", time.Since(died).Abs() < time.Hour, true)
		}
	})
}

// RabbitMQ 3.10 and 4.x order x-death differently.
func TestMultiHopHistoryIsTheSameOnBothVersions(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, broker := host.Dial(t), host.Open(t)
		for hops := 1; hops <= 6; hops++ {
			name := func(hop int) string { return fmt.Sprintf("path%d-hop%d", hops, hop) }
			owner.Queue(name(hops), nil)
			var want []string
			for hop := hops - 1; hop >= 0; hop-- {
				owner.Queue(name(hop), amqp.Table{"x-message-ttl": int32(0), "x-dead-letter-exchange": "", "x-dead-letter-routing-key": name(hop + 1)})
				want = append(want, name(hop))
			}
			owner.Send("", name(0), amqp.Publishing{})
			owner.AwaitDepth(name(hops), 1)

			letter := rig.OnlyLetter(t, broker, name(hops))
			var got []string
			for _, event := range letter.History {
				got = append(got, event.Queue)
			}
			rig.Equal(t, "history", got, want)
			rig.Equal(t, "origin", letter.Origin.Queue, name(0))
		}
	})
}

func TestListingNeverUsesUpADeliveryLimit(t *testing.T) {
	for name, queue := range map[string]struct {
		args     amqp.Table
		listings int
		policy   bool
	}{
		"by default":  {amqp.Table{"x-queue-type": "quorum"}, 100, false},
		"of zero":     {amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(0)}, 3, false},
		"of minus 1":  {amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(-1)}, 3, false},
		"by a policy": {amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(1 << 30)}, 12, true},
	} {
		t.Run(name, func(t *testing.T) {
			rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
				owner := host.Dial(t)
				if queue.policy {
					host.API(t, http.MethodPut, "policies/"+host.Name+"/limit",
						map[string]any{"pattern": "^dead$", "definition": map[string]any{"delivery-limit": 2}})
				}
				owner.Queue("dead", queue.args)
				owner.DeadLetterEachWay("dead")
				for i, id := range rig.IDs("m", 36) {
					owner.Send("", "dead", amqp.Publishing{MessageId: id, UserId: "guest", Priority: uint8(i % 10)})
				}
				operator := host.As(t, ".*", ".*", ".*").With("management=off").Open(t)
				first := sortedLetters(t, operator, "dead")
				rig.Equal(t, "letters", len(first), 40)
				for i := 0; i < queue.listings && !t.Failed(); i++ {
					rig.Equal(t, "letters", sortedLetters(t, operator, "dead"), first)
				}
				rig.Equal(t, "queues", host.Names(t, "queues"), []string{"dead", "delivery_limit", "expired", "maxlen", "rejected"})
			})
		})
	}
}

func TestAPageThatWasTakenAheadAndNotWantedIsNotWornOut(t *testing.T) {
	const letters, wanted = 2600, 200 // The last one that is wanted is on the third page.
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, broker := host.Dial(t), host.Open(t)
		owner.Queue("dead", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(1)})
		rig.Publish(t, broker, "dead", rig.IDs("m", letters)...)
		for range 2 {
			seen := 0
			for _, err := range triage.Scan(t.Context(), broker, "dead", triage.Filter{}) {
				if rig.Must(t, err); seen == wanted {
					break
				}
				seen++
			}
		}
		rig.Equal(t, "letters", len(rig.Letters(t, broker, "dead")), letters)
	})
}

func TestReaderWhoCannotPutLettersBackIsRefused(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner := host.Dial(t)
		owner.Queue("dead", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(0)})
		owner.Send("", "dead", amqp.Publishing{})
		_, err := triage.List(t.Context(), host.As(t, "^$", "^$", ".*").With("management=off").Open(t), "dead", triage.Filter{})
		rig.ErrorHas(t, err, "delivery limit", "write permission on amq.default")
		owner.AwaitDepth("dead", 1)
	})
}

func TestReplayOfABrokerDeathReachesOnlyItsQueue(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, broker := host.Dial(t), host.Open(t)
		owner.Queue("dead", nil)
		owner.DeadLetterEachWay("dead")
		rig.Replay(t, broker, "dead", deadletter.Rejected, 1)
		replayed := owner.Take("rejected")
		for name := range replayed.Headers {
			if !strings.HasPrefix(name, "tailrace-") {
				t.Errorf("the replay has the header %s", name)
			}
		}
		rig.Must(t, replayed.Reject(false))
		owner.AwaitDepth("dead", 4)
		again, err := triage.List(t.Context(), broker, "dead", triage.Filter{IDs: []string{"rejected"}})
		rig.Must(t, err)
		rig.Equal(t, "attempts, replays and events", [3]int{int(again[0].Attempts), again[0].Replays, len(again[0].History)}, [3]int{1, 1, 3})
	})
}

func TestLettersRemovedFromAmongOthersStayRemoved(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker := host.Open(t)
		// Short scans end while their acknowledgements are still buffered, and the long one uses several channels.
		for round, n := range []int{600, 600, 600, 4000} {
			queue, letters := fmt.Sprint("orders-", round), make([]deadletter.Envelope, n)
			for i, id := range rig.IDs("m", n) {
				letters[i].ID = id
			}
			rig.Park(t, broker, queue, letters...)
			var kept, left []string
			rig.Must(t, broker.Driver().Scan(t.Context(), queue+".dlq", driver.Take, func(page []deadletter.Envelope) (remove []int, _ error) {
				for i := range page {
					if i%3 == 1 {
						remove = append(remove, i)
					} else {
						kept = append(kept, page[i].ID)
					}
				}
				return remove, nil
			}))
			for _, letter := range rig.Letters(t, broker, queue+".dlq") {
				left = append(left, letter.MessageID)
			}
			rig.Equal(t, "left", slices.Sorted(slices.Values(left)), slices.Sorted(slices.Values(kept)))
		}
	})
}

// stall makes a quorum queue fall behind. The broker wakes it by itself, so that a failure cannot leave it asleep.
func stall(t *testing.T, host *rabbittest.Host, queue string) {
	t.Helper()
	host.Paste(t, `rabbitmqctl eval "Q = '`+host.Name+"_"+queue+`', sys:suspend(Q), timer:apply_after(2500, sys, resume, [Q])."`)
}

func TestLettersRemovedDuringAFloodStayRemoved(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker, producer, ids := host.Open(t), host.Dial(t), rig.IDs("m", 400)
		letters := make([]deadletter.Envelope, len(ids))
		for i, id := range ids {
			letters[i].ID = id
		}
		rig.Park(t, broker, "orders", letters...)
		seen := 0
		rig.Must(t, broker.Driver().Scan(t.Context(), "orders.dlq", driver.Take, func(page []deadletter.Envelope) (remove []int, _ error) {
			for i := range page {
				if page[i].ID != ids[0] { // Behind a letter that stays, each is acknowledged by itself.
					remove = append(remove, i)
				}
			}
			if seen += len(page); seen == len(ids) {
				stall(t, host, "orders.dlq")
				for range 20 {
					rig.Must(t, producer.PublishWithContext(t.Context(), "", "orders.dlq", false, false, amqp.Publishing{MessageId: "new"}))
				}
			}
			return remove, nil
		}))
		var left []string
		for _, letter := range rig.Letters(t, broker, "orders.dlq") {
			if letter.MessageID != "new" {
				left = append(left, letter.MessageID)
			}
		}
		rig.Equal(t, "left", left, ids[:1])
	})
}

// RabbitMQ reports a quorum queue as empty if it takes over 250 ms to answer.
func TestABusyQueueDoesNotPassForEmpty(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, broker := host.Dial(t), host.Open(t)
		owner.Queue("dead", amqp.Table{"x-queue-type": "quorum"})
		owner.Send("", "dead", amqp.Publishing{})
		stall(t, host, "dead")
		rig.OnlyLetter(t, broker, "dead")
	})
}
