package redis

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/tailrace-go/tailrace/internal/intake"
)

const (
	// leaseTime is longer than a renewal's interval and its timeout together, so a
	// holder that is cut off knows it before anyone else takes its place.
	leaseTime  = 20 * time.Second
	renewEvery = 5 * time.Second
)

// presence shows others that a consumer, or a scan that takes, is alive. It is
// a key that expires, and a subscription to the channel of the same name.
type presence struct {
	driver *redis
	lease  string
	// The link holds the subscription. Its life ends when the presence may have.
	*link
}

// appear makes a presence whose lease can be read as the given consumer group. ctx covers only the start.
func (r *redis) appear(ctx context.Context, group string) (_ *presence, err error) {
	p := &presence{r, r.keys.lease(rand.Text()), r.dedicated(context.Background())}
	defer context.AfterFunc(ctx, func() { p.end(ctx.Err()) })()
	defer func() {
		if err != nil {
			p.end(err)
		}
	}()
	// Nothing is ever published there, so the connection is only held. Redis refuses
	// it when it is full, or to a user without channels, and then the key has to do.
	_, err = p.ask(command("SUBSCRIBE", p.lease))
	subscribed := err == nil
	if !subscribed && !isRefusal(err) {
		return nil, err
	}

	r.mu.Lock()
	abandoned := r.abandoned
	r.abandoned = nil
	r.mu.Unlock()
	if err := r.one(ctx, appearScript.call(append([]string{p.lease}, abandoned...), group, leaseTime.Milliseconds(), subscribed)).Err(); err != nil {
		r.abandon(abandoned...)
		return nil, err
	}
	go p.renew()
	return p, nil
}

// abandon lets this process's next consumer begin with what an earlier one held, and so keep the order of keys.
func (r *redis) abandon(leases ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.abandoned = append(r.abandoned, leases...)
}

func (p *presence) renew() {
	for intake.Sleep(p.life, renewEvery) {
		ctx, cancel := context.WithTimeout(p.life, replyTimeout)
		err := p.driver.one(ctx, renewScript.call([]string{p.lease}, leaseTime.Milliseconds())).Err()
		if cancel(); err != nil {
			p.end(fmt.Errorf("cannot renew the lease: %w", err))
		}
	}
}

// check asks Redis whether the presence lasts. Its own life ends only at the next renewal.
func (p *presence) check(ctx context.Context) error {
	alive, err := p.driver.one(ctx, aliveScript.call([]string{p.lease})).Bool()
	if err == nil && !alive {
		p.end(errors.New("the lease has ended"))
	}
	return cmp.Or(err, context.Cause(p.life))
}
