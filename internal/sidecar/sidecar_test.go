package sidecar

import (
	"encoding/json"
	"reflect"
	"testing"
	"time"

	"github.com/tailrace-go/tailrace/deadletter"
)

func TestPropertiesByHandMatchTheirJSON(t *testing.T) {
	at := time.Date(2026, 3, 4, 5, 6, 7, 120_000_000, time.FixedZone("", 3600))
	for _, p := range []deadletter.Properties{
		{Timestamp: at}, {Timestamp: time.Unix(1, 0)}, {Timestamp: time.Unix(1<<40, 0)}, {Timestamp: at, RoutingKey: "key"},
	} {
		want, _ := json.Marshal(p)
		encoded, err := encodeProperties(&p)
		if err != nil || string(encoded) != string(want) {
			t.Errorf("got %s, %v; want %s", encoded, err, want)
		}
		p.Timestamp = p.Timestamp.UTC()
		if back, err := decodeProperties(encoded); err != nil || !reflect.DeepEqual(back, p) {
			t.Errorf("%s came back as %+v, %v", encoded, back, err)
		}
	}
}
