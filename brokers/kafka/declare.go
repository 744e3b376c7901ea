package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/twmb/franz-go/pkg/kadm"
	"golang.org/x/sync/errgroup"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

func (k *kafka) Declare(ctx context.Context, sub driver.Subscription) ([]string, error) {
	if err := sub.RefuseLimits("Kafka"); err != nil {
		return nil, err
	}
	source, err := k.ensure(ctx, escape(sub.Topic), &blueprint{partitions: k.config.Partitions})
	if err == nil && source.forbids(kadm.OpRead) {
		err = fmt.Errorf("this user may not read topic %q", escape(sub.Topic))
	}
	if err != nil {
		return nil, err
	}

	own := slices.Concat(consumedTopics(sub)[1:], []string{parkingTopic(sub)})
	warnings := make([]string, len(own)+2)
	var declaring errgroup.Group
	for i, name := range own {
		declaring.Go(func() (err error) {
			warnings[i], err = k.declareOwn(ctx, sub, name)
			return err
		})
	}
	declaring.Go(func() error {
		warnings[len(own)+1] = k.declareControl(ctx, sub)
		return nil
	})
	if _, err := k.ensure(ctx, journalTopic(sub), journalBlueprint); err != nil {
		warnings[len(own)] = fmt.Sprintf("without its journal, a message that kills the process is never parked, "+
			"and a restart resets the attempts of one with a key: %v", err)
	}
	if err := declaring.Wait(); err != nil {
		return nil, err
	}
	var said []string
	for _, warning := range warnings {
		if warning != "" {
			said = append(said, warning)
		}
	}
	return said, nil
}

func (k *kafka) declareOwn(ctx context.Context, sub driver.Subscription, name string) (warning string, err error) {
	t, err := k.ensure(ctx, name, k.ownBlueprint(sub))
	switch {
	case err != nil:
		return "", err
	case t.forbids(kadm.OpWrite) && name != replayTopic(sub.Queue):
		return "", fmt.Errorf("this user may not write to topic %q", name)
	case t.forbids(kadm.OpRead) && name != parkingTopic(sub):
		return "", fmt.Errorf("this user may not read topic %q", name)
	case t.settings == nil:
		return fmt.Sprintf("this user cannot read the settings of topic %q; it discards unhandled records "+
			"unless it has retention.ms=-1, retention.bytes=-1 and cleanup.policy=delete", name), nil
	case !t.keepsEverything():
		return fmt.Sprintf("topic %q discards unhandled records by its retention or compaction: %s", name, k.alterCommand(name, keepingSettings)), nil
	default:
		return "", nil
	}
}

func (k *kafka) declareControl(ctx context.Context, sub driver.Subscription) (warning string) {
	name := controlTopic(sub.Queue)
	t, err := k.ensure(ctx, name, controlBlueprint)
	if err == nil && t.forbids(kadm.OpRead) {
		err = errors.New("this user may not read it")
	} else if err == nil {
		err = k.register(ctx, sub)
	}
	if err != nil {
		return fmt.Sprintf("without Read and Write on topic %q, an operator can neither list nor pause this subscription: %v", name, err)
	}
	if t.expires() {
		return fmt.Sprintf("topic %q forgets this subscription's names, and a pause, by its retention: %s", name, k.alterCommand(name, controlSettings))
	}
	return ""
}

// ownBlueprint spreads retries over the replicas, without the cost of a very wide topic several times over.
func (k *kafka) ownBlueprint(sub driver.Subscription) *blueprint {
	partitions := k.config.Partitions
	if source, known := k.knownTopic(escape(sub.Topic)); known {
		partitions = min(partitions, source.partitions)
	}
	return keeping(partitions)
}
