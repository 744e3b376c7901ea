package rabbitmq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/brokers/rabbitmq/internal/vhost"
)

// This file has what a scan settles before it takes its first letter.

func (s *scan) lockName() string { return s.queue + vhost.ScanSuffix }

// lock keeps two scans from each seeing part of the queue. It is an exclusive queue, which
// ends with its connection. A user who may not declare one only waits for those who can.
func (s *scan) lock(ctx context.Context) error {
	mayDeclare := !s.rabbit.config.NoDeclare
	for deadline := time.Now().Add(lockWait); ; time.Sleep(scanPoll) {
		var err error
		if mayDeclare {
			err = s.admin.call(func(ch *amqp.Channel) error {
				_, err := ch.QueueDeclare(s.lockName(), false, false, true, false, amqp.Table{argQueueType: vhost.Classic})
				return err
			})
		} else {
			_, _, err = s.admin.depth(s.lockName())
		}
		switch s.locked = mayDeclare && err == nil; {
		case hasCode(err, amqp.AccessRefused) && mayDeclare:
			mayDeclare = false
		case hasCode(err, amqp.AccessRefused):
			return nil
		case !hasCode(err, amqp.ResourceLocked) || ctx.Err() != nil:
			return cmp.Or(ctx.Err(), err)
		case time.Now().After(deadline):
			return fmt.Errorf("%w: someone else is reading %q, and holds its letters until they finish; try again later", driver.ErrIncomplete, s.queue)
		}
	}
}

func (s *scan) unlock() {
	if s.locked {
		_ = s.admin.call(func(ch *amqp.Channel) error { // It also ends with the connection, only later.
			_, err := ch.QueueDelete(s.lockName(), false, false, false)
			return err
		})
	}
}

// findOtherReaders returns an error if letters may be out with someone else, where a queue's depth does not count them.
func (s *scan) findOtherReaders(ctx context.Context) error {
	// The last scan's consumer may linger for a moment, and the API's figures for two of its rounds.
	const consumerLag, statisticsLag, poll = 2 * time.Second, 15 * time.Second, 100 * time.Millisecond
	for started := time.Now(); ctx.Err() == nil; time.Sleep(poll) {
		if s.others, _ = s.admin.consumers(s.queue); s.others > 0 {
			if time.Since(started) < consumerLag {
				continue
			}
			return fmt.Errorf("%w: %q has another consumer, which may hold some", driver.ErrIncomplete, s.queue)
		}
		counts, err := s.rabbit.counts(ctx, s.queue)
		if err != nil || counts.MessagesUnacknowledged == 0 {
			break
		}
		if depth, _, _ := s.admin.depth(s.queue); depth >= counts.Messages {
			break
		}
		if time.Since(started) > statisticsLag {
			return fmt.Errorf("%w: another client holds %d of those in %q", driver.ErrIncomplete, counts.MessagesUnacknowledged, s.queue)
		}
	}
	return nil
}

// learnSettings prefers the management API, which shows policies too. The result has no Queue if nothing is known.
func (s *scan) learnSettings(ctx context.Context) (vhost.Settings, error) {
	if found, err := s.rabbit.settingsInForce(ctx, s.queue); err == nil {
		return found, nil
	}
	if s.rabbit.config.NoDeclare {
		return vhost.Settings{}, nil
	}
	found, err := s.admin.inspect(s.queue, quorumArgs())
	if !found.known {
		return vhost.Settings{}, err
	}
	return found.declared(), nil
}

func (s *scan) planRenewal(ctx context.Context) error {
	found, err := s.learnSettings(ctx)
	atRisk := true
	switch {
	case err != nil:
		return err
	case found.Queue == nil:
		s.persist = true
	case found.Queue.Kind() == vhost.Stream:
		return fmt.Errorf("%q is a stream, not a parking queue", s.queue)
	case found.Queue.Kind() == vhost.Classic:
		return nil
	default:
		if _, atRisk = found.DeliveryLimit(s.admin.conn.majorVersion()); !atRisk {
			s.renewFrom = renewAfter
		}
	}
	for _, exchange := range entrancesOf(s.queue) {
		if err = s.rabbit.checkWrite(ctx, exchange); err == nil {
			s.renewVia = &exchange
			return nil
		} else if errors.Is(err, errNoVerdict) {
			break
		}
	}
	switch {
	case !atRisk:
		return nil
	case errors.Is(err, errNoVerdict):
		return fmt.Errorf("cannot read %q safely now: %w", s.queue, err)
	default:
		return fmt.Errorf("reading %q could use up its delivery limit and destroy letters; "+
			"give user %q write permission on amq.default, so that they can be put back as copies", s.queue, s.rabbit.uri.Username)
	}
}
