package main

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/internal/rig"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func isolate(t *testing.T, endpoint string) {
	t.Helper()
	t.Setenv("TAILRACE_BROKER", "")
	t.Setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "")
	t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
}

func TestPrintsATree(t *testing.T) {
	isolate(t, "")
	file, err := os.Create(filepath.Join(t.TempDir(), "output"))
	rig.Must(t, err)
	defer file.Close()
	stdout := os.Stdout
	os.Stdout = file
	err = run(t.Context())
	os.Stdout = stdout
	rig.Must(t, err)

	output, err := os.ReadFile(file.Name())
	rig.Must(t, err)
	varying := regexp.MustCompile(`(?m)^ *\d+ms  |[0-9a-f]{32}| wait=\S+`)
	rig.Equal(t, "output", varying.ReplaceAllString(string(output), ""), "\ntrace \n"+`POST /checkout
└─ send purchases
   └─ process purchases  attempt=1 business_id=A-1042 outcome=handled
      └─ send shipments
         ├─ process shipments  attempt=1 business_id=A-1042 outcome=retried  ✗ the carrier is unavailable
         ├─ process shipments  attempt=2 business_id=A-1042 outcome=retried  ✗ the carrier is unavailable
         └─ process shipments  attempt=3 business_id=A-1042 outcome=parked  ✗ the carrier is unavailable
            └─ park shipments.dlq  reason=exhausted attempt=3 business_id=A-1042

trace , linked to trace `+`
replay shipments  business_id=A-1042
└─ process shipments  attempt=1 business_id=A-1042 outcome=handled
`)
}

func TestExportsByOTLP(t *testing.T) {
	exported := make(chan []byte, 10)
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if body, err := io.ReadAll(r.Body); err == nil && r.URL.Path == "/v1/traces" {
			exported <- body
		}
	}))
	defer collector.Close()
	isolate(t, collector.URL)
	rig.Must(t, run(t.Context()))
	var all []byte
	for len(exported) > 0 {
		all = append(all, <-exported...)
	}
	rig.Equal(t, "exported attempts", bytes.Count(all, []byte("process shipments")), 4)
}
