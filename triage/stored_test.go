package triage_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/triage"
)

func TestExportVersion1(t *testing.T) {
	golden, err := os.ReadFile("testdata/export-v1.jsonl")
	rig.Must(t, err)
	utf16 := []byte{0xff, 0xfe}
	for _, b := range golden {
		utf16 = append(utf16, b, 0)
	}
	for _, file := range [][]byte{golden, utf16} {
		broker := memory.New()
		defer broker.Close()
		_, err = triage.Import(t.Context(), broker, "orders.dlq", bytes.NewReader(file), triage.Operator{})
		rig.Must(t, err)
		rig.Equal(t, "message", rig.OnlyLetter(t, broker, "orders.dlq").Message, deadletter.Envelope{
			ID: "order-1", Key: []byte("k"), Payload: []byte{0, 0xff}, Headers: deadletter.Headers{{Name: "n", Value: int64(7)}},
			Properties: deadletter.Properties{ContentType: "application/x-order", DeliveryMode: 2},
		})
		var exported strings.Builder
		_, err = triage.Export(t.Context(), broker, "orders.dlq", triage.Filter{}, triage.Redaction{}, &exported)
		rig.Must(t, err)
		rig.Equal(t, "export", exported.String(), string(golden))
	}
}

func TestImportNamesTheBadLine(t *testing.T) {
	const good = `{"tailrace_export":1,"message":{"payload":"x"}}` + "\n\n"
	for bad, cause := range map[string]string{
		`{"tailrace_export":2}`: "upgrade Tailrace", `{"tailrace_export":1}`: "no message", "id,reason\n" + good: "not a JSON object", "{\n": "jq needs -c",
		`{"tailrace_export":1,"message":{"payload":"caf` + "\xe9" + `"}}`:                      "not valid UTF-8",
		`{"tailrace_export":1,"message":{"headers":[{"name":"n","type":"int8","value":999}]}}`: `header "n"`,
	} {
		broker := memory.New()
		defer broker.Close()
		_, err := triage.Import(t.Context(), broker, "orders.dlq", strings.NewReader(good+bad), triage.Operator{})
		rig.ErrorHas(t, err, "line 3", cause)
		queues, err := triage.Queues(t.Context(), broker)
		rig.Must(t, err)
		rig.Equal(t, "queues", len(queues), 0)
	}
}

// The records are out of order, and each comes twice, as after a scan on RabbitMQ that was killed.
func TestAuditVersion1(t *testing.T) {
	golden, err := os.ReadFile("testdata/audit-v1.jsonl")
	rig.Must(t, err)
	broker := memory.New()
	defer broker.Close()
	to := driver.Destination{Kind: driver.ToParking, Subscription: driver.Subscription{DeadLetterQueue: "orders.audit-trail"}}
	for line := range bytes.Lines(golden) {
		rig.Must(t, errors.Join(broker.Driver().Send(t.Context(), to, []deadletter.Envelope{{Payload: line}, {Payload: line}})...))
	}
	changes, err := triage.Audit(t.Context(), broker, triage.AuditOptions{Letters: true})
	rig.Must(t, err)
	at := time.Date(2026, 1, 31, 8, 30, 0, 0, time.UTC)
	rig.Equal(t, "changes", changes, []triage.Change{{
		ID: "h4kq2m7xw3zd", At: at, Who: "oncall@ops", Action: "edit", Queue: "orders.dlq", Filter: triage.Filter{IDs: []string{"order-1"}},
		Detail: "to orders", Original: &deadletter.Envelope{ID: "order-1", Payload: []byte("old")}, Outcome: "replayed 1, left 0", EndedAt: at.Add(time.Second),
		Count: 1, Letters: []triage.ChangedLetter{{
			ID: "3fa85f6457174562", MessageID: "order-1", BusinessID: "1041", TraceID: "4bf92f3577b34da6a3ce929d0e0e4736", Reason: deadletter.Permanent, To: "orders",
		}},
	}})
	for _, id := range []string{"1041", "00-4BF92F3577B34DA6A3CE929D0E0E4736-00f067aa0ba902b7-01"} {
		found, err := triage.Find(t.Context(), broker, id, triage.FindOptions{})
		rig.Must(t, err)
		rig.Equal(t, id, found.Changes, changes)
	}
}

type fullDisk struct{ io.Writer }

func (fullDisk) Sync() error { return errors.New("the disk is full") }

// withoutTrail refuses audit records.
type withoutTrail struct{ driver.Driver }

func (d withoutTrail) Send(ctx context.Context, to driver.Destination, messages []deadletter.Envelope) []error {
	if strings.HasSuffix(to.Subscription.DeadLetterQueue, ".audit-trail") {
		return driver.FailAll(len(messages), errors.New("access refused"))
	}
	return d.Driver.Send(ctx, to, messages)
}

func TestNothingIsDiscardedWithoutItsCopyAndItsRecord(t *testing.T) {
	broker := brokers.New(withoutTrail{memory.New().Driver()})
	defer broker.Close()
	parkCause(t, broker, "seen", deadletter.Expired, 3)
	discard := func(options triage.DiscardOptions, meanwhile int) error {
		selection, err := triage.Select(t.Context(), broker, "orders.dlq", triage.Filter{})
		rig.Must(t, err)
		parkCause(t, broker, "later", deadletter.Expired, meanwhile)
		_, err = selection.Discard(t.Context(), options)
		return err
	}
	unrecorded := triage.Operator{NoAudit: true}
	rig.ErrorHas(t, discard(triage.DiscardOptions{Operator: unrecorded}, 0), "needs Save")
	rig.ErrorHas(t, discard(triage.DiscardOptions{Save: fullDisk{io.Discard}, Operator: unrecorded}, 0), "the disk is full")
	rig.Equal(t, "refused", errors.Is(discard(triage.DiscardOptions{NoSave: true}, 0), triage.ErrNoAudit), true)
	rig.Equal(t, "letters", len(rig.Letters(t, broker, "orders.dlq")), 3)

	rig.Must(t, discard(triage.DiscardOptions{NoSave: true, Operator: unrecorded}, 1))
	rig.Equal(t, "left", rig.OnlyLetter(t, broker, "orders.dlq").MessageID, "later-000000")
}
