// Package assumed has the imports and names that the manual's Go fragments take for granted.
package assumed

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/brokertest"
	"github.com/tailrace-go/tailrace/brokers/kafka"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/brokers/nats"
	"github.com/tailrace-go/tailrace/brokers/postgres"
	"github.com/tailrace-go/tailrace/brokers/pubsub"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq"
	"github.com/tailrace-go/tailrace/brokers/redis"
	"github.com/tailrace-go/tailrace/brokers/sqlite"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
	"github.com/tailrace-go/tailrace/router/routercqrs"
	"github.com/tailrace-go/tailrace/router/routertest"
	"github.com/tailrace-go/tailrace/triage"
	"github.com/tailrace-go/tailrace/triage/console"
)

type Order struct{ Customer string }

type Session struct {
	Email  string
	OnCall bool
}

// Any program.
var (
	ctx     context.Context
	err     error
	id, url string
	payload []byte
	db      *sql.DB
	pool    *pgxpool.Pool

	mux      *http.ServeMux
	sessions interface {
		Check(*http.Request) (Session, error)
	}

	t           *testing.T
	deleteQueue func(*testing.T, string)
)

// A service.
var (
	broker, oldBroker, newBroker *brokers.Broker

	r       *router.Router
	route   router.Route
	msg     *message.Message
	store   middleware.OnceStore
	handler func(*message.Message) error
	charge  func(context.Context, Order) error
)

// Stock Watermill.
var (
	config      amqp.Config
	stockRouter *message.Router
	publisher   message.Publisher
	subscriber  message.Subscriber

	commandConfig cqrs.CommandProcessorConfig
	eventConfig   cqrs.EventProcessorConfig
	groupConfig   cqrs.EventGroupProcessorConfig

	bookRoom, sendEmail, onBooked func(context.Context, *Order) error
)
