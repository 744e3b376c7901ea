package memory_test

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/tailrace-go/tailrace/brokers"
	"github.com/tailrace-go/tailrace/brokers/brokertest"
	"github.com/tailrace-go/tailrace/brokers/memory"
	"github.com/tailrace-go/tailrace/internal/rig"
	"github.com/tailrace-go/tailrace/router"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func harness() brokertest.Harness {
	const oneProcess, noDeletion = "the broker dies with its process", "nothing can delete a queue"
	server := new(memory.Server)
	return brokertest.Harness{
		Open: func(*testing.T) *brokers.Broker { return server.Connect() },
		Skip: map[string]string{
			"NothingIsLost/ConsumerIsKilledHoldingMessages": oneProcess,
			"NothingLoops/CountSurvivesKills":               oneProcess,
			"NothingLoops/KillerIsParkedWithOneReplica":     oneProcess,
			"NothingLoops/KillerIsParkedWithThreeReplicas":  oneProcess,
			"NothingLoops/OrdinaryKillsParkNothing":         oneProcess,
			"NothingLoops/CountInPlaceSurvivesKills":        oneProcess,
			"NothingIsLost/ParkingQueueIsDeleted":           noDeletion,
			"NothingIsLost/WorkQueueIsDeleted":              noDeletion,
			"NothingLoops/LongHandlerRunsOnce":              "there is no lease that could lapse",
		},
	}
}

func TestPromises(t *testing.T) { brokertest.Run(t, harness()) }

func TestWatermill(t *testing.T) { brokertest.RunWatermill(t, harness()) }

func TestDefaultRetriesRunOnTheFakeClock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broker, err := brokers.Open(t.Context(), "memory:")
		rig.Must(t, err)
		defer broker.Close()
		s := rig.Start(t, broker, router.Route{Topic: "orders"}, rig.Fail(errors.New("down")))
		began := time.Now()
		rig.Publish(t, broker, "orders", "m")
		rig.Must(t, memory.WaitIdle(t.Context(), broker))

		rig.Equal(t, "attempts", s.Stop().Attempts("m"), []int{1, 2, 3, 4, 5})
		const waits = (1 + 5 + 25 + 125) * time.Second
		if took := time.Since(began); took < waits*3/4 || took > waits*5/4 {
			t.Errorf("the waits add up to %v, want %v ± 25%%", took, waits)
		}
	})
}

func TestLimitsAreRefusedByName(t *testing.T) {
	broker := memory.New()
	defer broker.Close()
	err := broker.Declare(t.Context(), brokers.Subscription{Topic: "orders", Limits: brokers.Limits{MaxLength: 1}})
	rig.ErrorHas(t, err, "Limits")
	rig.Equal(t, "is unsupported", errors.Is(err, errors.ErrUnsupported), true)
}
