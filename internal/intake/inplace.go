package intake

import "context"

// KeepOrder makes the delivery retry in place, so that nothing overtakes it.
func (d *Delivery) KeepOrder() {
	d.inPlace = true
	d.consumer.ordered.Store(true)
}

// InPlace reports whether the delivery waits for its retries in this process, and not in the broker.
func (d *Delivery) InPlace() bool { return d.inPlace }

// Idle runs wait without a worker, and then takes one again at the supervisor's
// pace. It reports whether the delivery may run, which it may not once interrupted.
func (d *Delivery) Idle(attemptsSpent int, wait func(context.Context) bool) bool {
	c := d.consumer
	ctx, cancel := context.WithCancel(c.intake)
	defer cancel()
	if d.Revoked != nil {
		defer context.AfterFunc(d.Revoked, cancel)()
	}
	d.FreeWorker()
	c.idle.Add(1)
	defer c.idle.Add(-1)
	if attemptsSpent > 0 {
		c.retrying.Add(1)
		defer c.retrying.Add(-1)
	}
	c.warnIfStalled()
	return wait(ctx) && !d.Interrupted() && (c.supervisor == nil || c.supervisor.Pace(ctx, attemptsSpent)) &&
		d.TakeWorker(ctx) && !d.Interrupted()
}

// Remember stores the delivery's progress with the [Supervisor], if there is one, or in memory if the broker has no journal.
func (d *Delivery) Remember(progress Progress) {
	if memory := d.consumer.memory; memory != nil {
		d.inMemory = true
		memory.store(&d.Message, progress)
	} else if supervisor := d.consumer.supervisor; supervisor != nil {
		supervisor.Remember(d, progress)
	}
}

// Recall returns the progress of earlier deliveries of the message, or zero.
func (d *Delivery) Recall() Progress {
	if memory := d.consumer.memory; memory != nil {
		progress := memory.load(&d.Message)
		d.inMemory = progress.Attempts > 0
		return progress
	}
	if supervisor := d.consumer.supervisor; supervisor != nil && d.Redelivered {
		return supervisor.Recall(d)
	}
	return Progress{}
}
