package rabbitmq_test

import (
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage"
)

func TestReplayPushesNothingOutPastALimitThatItCannotSee(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		host.SetPolicy(t, "policies", "bound", "^(plain|misleading)$", map[string]any{"max-length": 10})
		owner, operator := host.Dial(t), host.With("management=off").Open(t)
		for queue, args := range map[string]amqp.Table{"plain": nil, "misleading": {"x-max-length": 1000}} {
			owner.Queue(queue, args)
			owner.Queue(queue+".dlq", nil)
			owner.Send("", queue, amqp.Publishing{MessageId: "waiting"})
			ids := rig.IDs("m", 30)
			for _, id := range ids {
				owner.Send("", queue+".dlq", amqp.Publishing{MessageId: id})
			}
			options := triage.ReplayOptions{To: queue, Filter: triage.Filter{Reasons: []deadletter.Reason{deadletter.Unknown}}, Patience: 100 * time.Millisecond}
			report, err := triage.Replay(t.Context(), operator, queue+".dlq", options)
			rig.Must(t, err)
			rig.Equal(t, queue+": the first message, and letters left", []any{owner.Take(queue).MessageId, report.Left}, []any{"waiting", len(ids)})
			if t.Failed() {
				continue
			}

			consumer := host.Dial(t)
			deliveries, err := consumer.Consume(queue, "", true, false, false, false, nil)
			rig.Must(t, err)
			options.Patience = rig.Patience
			_, err = triage.Replay(t.Context(), operator, queue+".dlq", options)
			rig.Must(t, err)
			for _, id := range ids {
				rig.Equal(t, "replayed", rig.Receive(t, "a letter", deliveries).MessageId, id)
			}
		}
	})
}
