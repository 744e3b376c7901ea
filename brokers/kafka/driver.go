package kafka

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
	"golang.org/x/sync/singleflight"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// kafka is the driver. Its own client produces and administers; each stream and scan has another.
type kafka struct {
	config  Config
	client  *kgo.Client
	admin   *kadm.Client
	open    context.Context //nolint:containedctx // It is the driver's lifetime.
	shut    context.CancelFunc
	lookups singleflight.Group
	seeds   seeds

	controls digests[control]
	removals digests[removals]
	// adopted has the names of the topics that adoptParking has accepted.
	adopted sync.Map
	// registrations has, by queue, what recentControl last read.
	registrations sync.Map
	// refusals has, by queue, when Paused was last refused.
	refusals  sync.Map
	lingering sync.WaitGroup

	mu     sync.Mutex
	topics map[string]topic
	usages map[string]usage
	// These are nil once the driver is closing.
	streams   map[*stream]struct{}
	idleLocks map[string]*idleLock
}

var (
	_ driver.HeaderLimiter   = (*kafka)(nil)
	_ driver.WindowSharer    = (*kafka)(nil)
	_ driver.Inspector       = (*kafka)(nil)
	_ driver.Pauser          = (*kafka)(nil)
	_ driver.Drainer         = (*kafka)(nil)
	_ driver.Examiner        = (*kafka)(nil)
	_ driver.TroubleReporter = (*stream)(nil)
	_ driver.Journal         = (*kafka)(nil)
)

// deliveryTimeout keeps what callers gave up on during an outage from being stored long after.
const deliveryTimeout = 30 * time.Second

func newDriver(config Config) (_ *kafka, err error) {
	k := &kafka{
		config: config, seeds: seeds{usable: config.Seeds}, topics: map[string]topic{}, usages: map[string]usage{},
		streams: map[*stream]struct{}{}, idleLocks: map[string]*idleLock{},
	}
	k.open, k.shut = context.WithCancel(context.Background())
	k.client, err = k.newClient(k.open,
		kgo.RequiredAcks(kgo.AllISRAcks()),
		kgo.ProducerLinger(0),
		kgo.RecordPartitioner(controlsFirst{config.partitioner()}),
		kgo.ProducerBatchMaxBytesFn(k.maxBatchBytes),
		kgo.MaxBufferedBytes(2*maxRecordBytes),
		kgo.UnknownTopicRetries(2),
		kgo.RecordDeliveryTimeout(deliveryTimeout),
	)
	if err != nil {
		k.shut()
		return nil, err
	}
	k.admin = kadm.NewClient(k.client)
	return k, nil
}

// newClient returns a client whose requests end with ctx, so that closing it then cannot hang.
func (k *kafka) newClient(ctx context.Context, options ...kgo.Opt) (*kgo.Client, error) {
	// Later versions name topics by id, and the client can forget one while it looks it up.
	const lastOffsetFetchByName = 9
	versions := kversion.Stable()
	versions.SetMaxKeyVersion(kmsg.OffsetFetch.Int16(), lastOffsetFetchByName)
	common := []kgo.Opt{
		kgo.SeedBrokers(k.seeds.current()...), kgo.ClientID("tailrace"), kgo.WithContext(ctx),
		kgo.MetadataMinAge(100 * time.Millisecond), kgo.DisableClientMetrics(), kgo.MaxVersions(versions),
	}
	if k.config.TLS != nil {
		common = append(common, kgo.DialTLSConfig(k.config.TLS))
	}
	if k.config.SASL != nil {
		common = append(common, kgo.SASL(k.config.SASL))
	}
	return kgo.NewClient(slices.Concat(common, k.config.Client, options)...)
}

// consumerOptions keep the markers of transactions, as they are the only way to see that their offsets hold no message.
func consumerOptions() []kgo.Opt {
	const fetchBytes = 8 << 20
	return []kgo.Opt{
		kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.KeepControlRecords(),
		kgo.FetchMaxBytes(fetchBytes), kgo.FetchMaxWait(500 * time.Millisecond),
		kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()),
	}
}

func (k *kafka) String() string { return k.config.name() }

// orClosed names the real cause of whatever fails because the driver was closed.
func (k *kafka) orClosed(err error) error {
	if err != nil && k.open.Err() != nil {
		return driver.ErrClosed
	}
	return err
}

func (k *kafka) Close() error {
	k.mu.Lock()
	streams, idleLocks := k.streams, k.idleLocks
	k.streams, k.idleLocks = nil, nil
	k.mu.Unlock()
	var closing sync.WaitGroup
	for s := range streams {
		closing.Go(func() { _ = s.Close() }) // What it could not commit is delivered again.
	}
	for _, idle := range idleLocks {
		closing.Go(idle.release)
	}
	closing.Wait()
	k.lingering.Wait()
	k.shut()
	k.seeds.probes.Wait()
	k.client.Close()
	return nil
}
