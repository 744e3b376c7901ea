package console_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/triage"
	"github.com/tailrace-go/tailrace/triage/console"
)

// A service mounts the console behind a proxy that signs people in, and names them in a header.
func Example() {
	broker := memory.New()
	defer broker.Close()

	handler, err := console.New(broker, console.Config{
		Authorize: func(r *http.Request) (console.User, error) {
			name := r.Header.Get("X-Forwarded-User")
			if name == "" {
				return console.User{}, errors.New("not signed in")
			}
			return console.User{Name: name, ReadOnly: name != "on-call"}, nil
		},
		Hosts:     []string{"ops.example.com"},
		Redaction: triage.Redaction{Fields: []string{"card.number"}},
	})
	if err != nil {
		log.Print(err)
		return
	}
	defer handler.Close()
	mux := http.NewServeMux()
	mux.Handle("/letters/", handler)

	for _, user := range []string{"on-call", ""} {
		request := httptest.NewRequestWithContext(context.Background(), http.MethodGet, "https://ops.example.com/letters/", nil)
		request.Header.Set("X-Forwarded-User", user)
		response := httptest.NewRecorder()
		mux.ServeHTTP(response, request)
		fmt.Printf("%q: %d\n", user, response.Code)
	}
	// Output:
	// "on-call": 200
	// "": 403
}
