package rabbitmq_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/intake"
	"github.com/tailrace-go/tailrace/internal/rabbittest"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/middleware"
)

func inspector(broker *brokers.Broker) driver.Inspector { return broker.Driver().(driver.Inspector) }

func deposit(t *testing.T, broker *brokers.Broker, queue string) error {
	t.Helper()
	to := driver.Destination{Kind: driver.ToParking, Subscription: driver.Subscription{DeadLetterQueue: queue}}
	return intake.Send(t.Context(), broker.Driver(), to, deadletter.Envelope{ID: "m", Properties: deadletter.Properties{RoutingKey: "original"}})
}

// browse returns the number of letters that a scan saw, and calls between after each page.
func browse(t *testing.T, broker *brokers.Broker, queue string, between func()) (seen int, err error) {
	t.Helper()
	err = broker.Driver().Scan(t.Context(), queue, driver.Browse, func(page []deadletter.Envelope) ([]int, error) {
		seen += len(page)
		between()
		return nil, nil
	})
	return seen, err
}

// stranger is a web server that is not RabbitMQ's, and notes the credentials that it gets.
type stranger struct {
	mu   sync.Mutex
	seen []string
}

func (s *stranger) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.seen = append(s.seen, r.Header.Get("Authorization"))
	if strings.HasPrefix(r.URL.Path, "/moved/") {
		http.Redirect(w, r, "/elsewhere", http.StatusFound)
		return
	}
	w.Header().Set("WWW-Authenticate", `Basic realm="Printer"`)
	w.WriteHeader(http.StatusUnauthorized)
}

func (s *stranger) requests() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.seen)
}

// behindStranger returns the host through a proxy whose default management address is a stranger's.
func behindStranger(t *testing.T, host *rabbittest.Host) (*rabbittest.Host, *stranger) {
	t.Helper()
	other := &stranger{}
	parsed, err := url.Parse(host.URL)
	rig.Must(t, err)
	for range 20 {
		server := httptest.NewServer(other)
		t.Cleanup(server.Close)
		address := net.JoinHostPort("127.0.0.1", strconv.Itoa(server.Listener.Addr().(*net.TCPAddr).Port-10000))
		if free, err := new(net.ListenConfig).Listen(t.Context(), "tcp", address); err == nil {
			rig.Must(t, free.Close())
			parsed.Host = rig.NewProxyAt(t, address, parsed.Host).Address
			through := *host
			through.URL = parsed.String()
			return &through, other
		}
	}
	t.Fatal("found no free pair of ports")
	return nil, nil
}

func TestGuessedAPIGetsNoPasswordAndServicesLeaveItAlone(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		through, other := behindStranger(t, host)
		broker := through.Open(t)
		s := rig.Start(t, broker, orders, rig.Fail(errDown))
		rig.Publish(t, broker, "orders", "m")
		s.AwaitParked(1)
		s.Stop()
		rig.Equal(t, "a service's requests", other.requests(), nil)

		_, err := inspector(broker).Queues(t.Context())
		rig.ErrorHas(t, err, "does not answer as RabbitMQ does", "management=http://")
		rig.OnlyLetter(t, broker, "orders.dlq")
		described, err := inspector(broker).Queue(t.Context(), "orders")
		rig.Must(t, err)
		rig.Equal(t, "queue", described, driver.Queue{Name: "orders", LimitUnknown: true, ParksIn: "orders.dlq"})
		rig.Equal(t, "an operator's requests", other.requests(), []string{""})
	})
}

func TestManagementOption(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		other := &stranger{}
		server := httptest.NewServer(other)
		defer server.Close()
		api, untagged := host.File(t, "management-url"), host.As(t, ".*", ".*", ".*")
		for _, option := range []string{api, api + "/api/", url.QueryEscape(api)} {
			_, err := inspector(untagged.With("management=" + option + "&heartbeat=5").Open(t)).Queues(t.Context())
			rig.Must(t, err)
		}
		for option, cause := range map[string]string{
			"heartbeat=5":    "refuses user",
			"management=off": "it is off",
			"management=" + strings.Replace(api, ":guest@", ":hunter2@", 1): `refuses user "guest"`,
			"management=" + server.URL + "/moved":                           "redirect",
		} {
			_, err := inspector(untagged.With(option).Open(t)).Queues(t.Context())
			rig.ErrorHas(t, err, cause, "management tag")
			rig.Equal(t, "shows the password", strings.Contains(err.Error(), "hunter2"), false)
		}
		rig.Equal(t, "requests, with the redirect not followed", len(other.requests()), 1)
		for _, option := range []string{"", "on", "ftp://127.0.0.1", "http://app:hunter/2@127.0.0.1", "http://app:12/hunter2@127.0.0.1"} {
			rig.Refused(t, host.With("management="+option).URL, "must be off, or look like")
		}
		rig.Refused(t, host.File(t, "tls-url")+"?management="+server.URL, "unencrypted")
	})
}

func TestForeignQueuesAreDescribed(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner := host.Dial(t)
		to := func(queue string, more amqp.Table) amqp.Table {
			more["x-dead-letter-exchange"], more["x-dead-letter-routing-key"] = "", queue
			return more
		}
		owner.Queue("graveyard", nil)
		owner.Queue("mail", to("graveyard", amqp.Table{"x-max-length": 9}))
		owner.Queue("sms", to("sms-later", amqp.Table{"x-max-length": 2}))
		owner.Queue("sms-later", to("sms", amqp.Table{"x-message-ttl": 3_600_000}))
		owner.Queue("push", amqp.Table{"x-max-length-bytes": 1000})
		owner.Queue("log", amqp.Table{"x-queue-type": "stream"})
		host.SetPolicy(t, "policies", "bound", "^(mail|sms)$", map[string]any{"max-length": 7})
		host.SetPolicy(t, "operator-policies", "cap", "^(mail|sms)$", map[string]any{"max-length": 4})
		owner.Send("", "graveyard", amqp.Publishing{})
		owner.Send("", "sms-later", amqp.Publishing{})
		for range 6 { // The broker shows which limit is in force.
			owner.Send("", "mail", amqp.Publishing{})
		}
		owner.AwaitDepth("graveyard", 3)

		got, err := inspector(host.As(t, "^$", "^$", "^$").Tagged(t, "management").Open(t)).Queues(t.Context())
		rig.Must(t, err)
		rig.Equal(t, "queues that a user without rights sees", len(got), 4)
		got, err = inspector(host.Open(t)).Queues(t.Context())
		rig.Must(t, err)
		slices.SortFunc(got, func(a, b driver.Queue) int { return strings.Compare(a.Name, b.Name) })
		rig.Equal(t, "queues", got, []driver.Queue{
			{Name: "graveyard", Parking: true, Depth: 3},
			{Name: "mail", Depth: 4, Limit: 4, ParksIn: "graveyard"},
			{Name: "push", LimitUnknown: true},
			{Name: "sms", Waiting: 1, Limit: 2},
		})
		mail, err := inspector(host.With("management=off").Open(t)).Queue(t.Context(), "mail")
		rig.Must(t, err)
		rig.Equal(t, "by AMQP alone", mail, driver.Queue{Name: "mail", Depth: 4, Limit: 9, LimitUnknown: true})
	})
}

func TestParkingQueueIsReachedByItsNameAlone(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, admin := host.Dial(t), host.Open(t)
		rig.Must(t, admin.Declare(t.Context(), brokers.Subscription{Topic: "orders"}))
		owner.Queue("dead", nil)
		owner.Queue("foreign", nil)
		const own = `^(orders|dead)(\..*)?$`
		narrow := host.As(t, own, own, own).Open(t)
		for _, queue := range []string{"orders.audit-trail", "orders.dlq", "dead.audit-trail", "dead"} {
			rig.Must(t, deposit(t, narrow, queue))
			for range 4 { // Every third look makes a copy.
				rig.Equal(t, "key in "+queue, rig.OnlyLetter(t, narrow, queue).Message.Properties.RoutingKey, "original")
			}
		}
		owner.Delete("orders.audit-trail")
		rig.Must(t, deposit(t, narrow, "orders.audit-trail"))
		rig.OnlyLetter(t, narrow, "orders.audit-trail")

		before := host.Names(t, "exchanges")
		rig.Must(t, deposit(t, admin, "foreign"))
		rig.OnlyLetter(t, admin, "foreign")
		rig.Equal(t, "exchanges", host.Names(t, "exchanges"), before)
		rig.ErrorHas(t, deposit(t, narrow, "foreign"), "foreign")

		owner.Queue("mail", amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"})
		owner.Queue("sms", nil)
		_, err := owner.Consume("sms", "", false, false, false, false, nil)
		rig.Must(t, err)
		for _, queue := range []string{"orders", "mail", "sms"} {
			rig.ErrorHas(t, deposit(t, admin, queue), "is a work queue")
		}
		rig.ErrorHas(t, deposit(t, admin, "orders.pause"), "not a parking queue")
	})
}

func TestSomeoneElsesQueueIsNoPauseSwitch(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner, broker := host.Dial(t), host.Open(t)
		owner.Queue("orders.pause", nil)
		owner.Send("", "orders.pause", amqp.Publishing{})
		rig.Start(t, broker, orders, rig.Succeed).AwaitLog("cannot stop this route", 1)
		paused, err := broker.Driver().(driver.Pauser).Paused(t.Context(), "orders")
		rig.Must(t, err)
		rig.Equal(t, "paused", paused, false)
		for _, operator := range []*rabbittest.Host{host, host.With("declare=false")} {
			rig.ErrorHas(t, operator.Open(t).Driver().(driver.Pauser).SetPaused(t.Context(), "orders", false), "in other use")
		}
		owner.AwaitDepth("orders.pause", 1)
	})
}

func TestMissingPauseSwitchIsAskedAfterOnce(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		replica := host.With("declare=false").Open(t).Driver().(driver.Pauser)
		ask := func() {
			paused, err := replica.Paused(t.Context(), "orders")
			rig.Must(t, err)
			rig.Equal(t, "paused", paused, false)
		}
		ask()
		// Only a replica that asked again would see this.
		owner := host.Dial(t)
		owner.Queue("orders.pause", nil)
		owner.Send("", "orders.pause", amqp.Publishing{})
		ask()
	})
}

func TestScanThatMissedLettersSaysSo(t *testing.T) {
	for name, meddle := range map[string]func(t *testing.T, owner *rabbittest.Client) (between func(), seen int){
		"a consumer holds some": func(t *testing.T, owner *rabbittest.Client) (func(), int) {
			rig.Must(t, owner.Qos(5, 0, false))
			_, err := owner.Consume("dead", "", false, false, false, false, nil)
			rig.Must(t, err)
			owner.AwaitDepth("dead", 15)
			return func() {}, 15
		},
		"they are purged meanwhile": func(t *testing.T, owner *rabbittest.Client) (func(), int) {
			return func() {
				_, err := owner.QueuePurge("dead", false)
				rig.Must(t, err)
			}, 16
		},
	} {
		t.Run(name, func(t *testing.T) {
			rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
				owner := host.Dial(t)
				owner.Queue("dead", nil)
				for range 20 {
					owner.Send("", "dead", amqp.Publishing{})
				}
				between, want := meddle(t, owner)
				seen, err := browse(t, host.With("management=off").Open(t), "dead", between)
				rig.Equal(t, fmt.Sprintf("%v is ErrIncomplete", err), errors.Is(err, driver.ErrIncomplete), true)
				rig.Equal(t, "seen", seen, want)
			})
		})
	}
}

func TestAPIShowsALetterThatIsHeldWithoutAConsumer(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		owner := host.Dial(t)
		owner.Queue("dead", nil)
		owner.Send("", "dead", amqp.Publishing{})
		owner.Take("dead")
		rig.Poll(t, "the statistics to catch up", func() bool {
			time.Sleep(200 * time.Millisecond) // Each question costs the broker a connection.
			return strings.Contains(string(host.API(t, http.MethodGet, "queues/"+host.Name+"/dead", nil)), `"messages_unacknowledged":1`)
		})
		_, err := browse(t, host.Open(t), "dead", func() {})
		rig.ErrorHas(t, err, driver.ErrIncomplete.Error(), "holds 1")
	})
}

func TestScanLearnsAPolicysDeliveryLimit(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		// AMQP shows only the argument, and the first return would discard the letter.
		host.SetPolicy(t, "policies", "limit", "^dead$", map[string]any{"delivery-limit": 0})
		owner, broker := host.Dial(t), host.Open(t)
		owner.Queue("dead", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(1 << 30)})
		owner.Send("", "dead", amqp.Publishing{})
		for range 3 {
			rig.OnlyLetter(t, broker, "dead")
		}
	})
}

func TestDrainWithAMQPAloneGivesBackWhatItDoesNotTake(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		broker := host.With("management=off").Open(t)
		s := rig.Start(t, broker, orders, rig.Fail(middleware.RetryAfter(errDown, time.Hour)))
		rig.Publish(t, broker, "orders", rig.IDs("m", 6)...)
		s.AwaitRetried(6)
		s.Stop()
		ctx, cancel := context.WithTimeout(t.Context(), rig.Patience)
		defer cancel()
		sub, err := brokers.Subscription{Topic: "orders"}.Resolve(broker.Driver())
		rig.Must(t, err)
		stream, err := broker.Driver().(driver.Drainer).Drain(ctx, sub, 8)
		rig.Must(t, err)
		defer stream.Close()
		ids := make([]string, 6)
		for i := range ids {
			if i == 1 {
				rig.Must(t, stream.Resize(ctx, 0))
				rig.Must(t, stream.Resize(ctx, 100))
			}
			delivery, err := stream.Next(ctx)
			rig.Must(t, err)
			ids[i] = delivery.Message.ID
			stream.Ack(delivery.Tag)
		}
		slices.Sort(ids)
		rig.Equal(t, "drained", ids, rig.IDs("m", 6))
		host.Dial(t).Delete("orders")
		_, err = stream.Next(ctx)
		rig.ErrorHas(t, err, "has ended")
	})
}

func TestScanThatOutlastsTheConsumerTimeoutSaysSo(t *testing.T) {
	rabbittest.Require(t)
	t.Parallel()
	const node = "rabbitmq"
	nodes := rig.StartNodes(t, node)
	nodes.Run("ctl", node, "eval", "application:set_env(rabbit, consumer_timeout, 300), application:set_env(rabbit, channel_tick_interval, 100).")
	host := rabbittest.HostOn(t, nodes, node)
	owner, broker := host.Dial(t), host.Open(t)
	for _, letters := range []int{1, 20} { // It strikes on the last page, and before it.
		queue := "dead" + strconv.Itoa(letters)
		owner.Queue(queue, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(1 << 30)})
		for range letters {
			owner.Send("", queue, amqp.Publishing{})
		}
		_, err := browse(t, broker, queue, func() { owner.AwaitDepth(queue, letters) })
		rig.ErrorHas(t, err, driver.ErrIncomplete.Error(), "consumer_timeout")
		owner.AwaitDepth(queue, letters)
	}
}

func TestLockedDownRouteFindsASlotOutsideItsPolicy(t *testing.T) {
	rabbittest.Each(t, func(t *testing.T, host *rabbittest.Host) {
		admin, hour := host.Open(t), driver.WaitRange{Shortest: 4000 * time.Second, Longest: 4000 * time.Second}
		for _, waits := range [][]driver.WaitRange{rig.Quick.Ranges(), {hour}} {
			rig.Must(t, admin.Declare(t.Context(), brokers.Subscription{Topic: "orders", RetryWaits: waits}))
		}
		s := rig.Start(t, host.With("declare=false").Open(t), orders, rig.Fail(middleware.RetryAfter(errDown, time.Hour)))
		rig.Publish(t, admin, "orders", "m")
		s.AwaitRetried(1)
		host.Dial(t).AwaitDepth("orders.retry.4000000ms", 1)
	})
}
