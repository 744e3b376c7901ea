package rabbitmq

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/brokers/driver"
)

// A slot is a queue whose messages all wait equally long, so none waits behind
// one that is due later. Jitter spreads a burst over the slots in its window.

// grid holds the delays that slots can have: round numbers about 9% apart, from
// 10 ms to 11 days. Slot names are stored in brokers, so it must not change.
var grid = func() (delays []time.Duration) {
	steps := []int{10, 11, 12, 13, 14, 15, 16, 18, 20, 22, 25, 27, 30, 33, 36, 40, 43, 46, 50, 55, 60, 65, 70, 75, 80, 90}
	for unit := time.Millisecond; unit <= 10_000*time.Second; unit *= 10 {
		for _, step := range steps {
			delays = append(delays, time.Duration(step)*unit)
		}
	}
	return delays
}()

// roundUp returns the first of some ascending delays that is long enough, or else the longest.
func roundUp(delays []time.Duration, delay time.Duration) time.Duration {
	i, _ := slices.BinarySearch(delays, delay)
	return delays[min(i, len(delays)-1)]
}

// slotsFor returns the slots that serve a jitter window.
func slotsFor(window driver.WaitRange) []time.Duration {
	first, _ := slices.BinarySearch(grid, roundUp(grid, window.Shortest))
	end, _ := slices.BinarySearch(grid, window.Longest+1)
	return grid[first:max(end, first+1)]
}

// policySlots returns the slots that a subscription's retry policy uses, in order.
func policySlots(sub driver.Subscription) (slots []time.Duration) {
	for _, window := range sub.RetryWaits {
		slots = append(slots, slotsFor(window)...)
	}
	slices.Sort(slots)
	return slices.Compact(slots)
}

func slotName(sub driver.Subscription, delay time.Duration) string {
	return fmt.Sprintf("%s.%dms", sub.RetryQueue, delay.Milliseconds())
}

// waitingRoom is what is known of a subscription's slots.
type waitingRoom struct {
	mu       sync.Mutex
	declared map[time.Duration]bool
	// fixed lists the slots that exist, if this user cannot declare more.
	fixed []time.Duration
	// partial is set while fixed has only the slots of the retry policy, and no others were asked after.
	partial bool
	// missingAt has when slots were last found not to exist.
	missingAt map[time.Duration]time.Time
}

// missingMemory spares RabbitMQ's log, which gets an error for each question about a missing queue.
const missingMemory = 5 * time.Minute

func (w *waitingRoom) noteMissing(slot time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.missingAt[slot] = time.Now()
}

func (r *rabbit) room(sub driver.Subscription) *waitingRoom {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.rooms[sub.RetryQueue] == nil {
		r.rooms[sub.RetryQueue] = &waitingRoom{declared: map[time.Duration]bool{}, missingAt: map[time.Duration]time.Time{}}
	}
	return r.rooms[sub.RetryQueue]
}

// choose returns the slot for a delay, and whether it is known to exist.
func (w *waitingRoom) choose(delay time.Duration) (slot time.Duration, exists bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	slot = roundUp(grid, delay)
	if w.fixed != nil && (!w.partial || slices.Contains(w.fixed, slot)) {
		return roundUp(w.fixed, delay), true
	}
	return slot, w.declared[slot]
}

// candidates returns the slots that may hold messages. AMQP cannot list queues,
// so without a hint from the subscription that is all of them.
func (w *waitingRoom) candidates(sub driver.Subscription) []time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(sub.RetryWaits) == 0 {
		return grid
	}
	slots := slices.Concat(w.fixed, slices.Collect(maps.Keys(w.declared)))
	isReplica := len(slots) > 0 // It then uses the slots that the others do, and learns of them that way.
	for _, window := range sub.RetryWaits {
		for _, slot := range slotsFor(window) {
			if !isReplica || time.Since(w.missingAt[slot]) > missingMemory {
				slots = append(slots, slot)
			}
		}
	}
	slices.Sort(slots)
	return slices.Compact(slots)
}

func (r *rabbit) RoundDelay(sub driver.Subscription, delay time.Duration) time.Duration {
	slot, _ := r.room(sub).choose(delay)
	return max(slot, delay) // A retry that comes back early is sent round again.
}

// prepareSlots proves at start-up that retries will have somewhere to wait. It declares
// the slots of the first wait, the shortest, which the time to create one would distort most.
func (r *rabbit) prepareSlots(ctx context.Context, sub driver.Subscription) error {
	if len(sub.RetryWaits) == 0 {
		return nil
	}
	const most = 8 // A wider jitter window has dozens.
	slots := slotsFor(sub.RetryWaits[0])
	if err := r.declareSlot(ctx, sub, slots[0], false); err != nil {
		return err
	}
	for _, slot := range slots[1:min(len(slots), most)] {
		if _, err := r.slotFor(ctx, sub, slot, false); err != nil {
			return err
		}
	}
	return nil
}

// slotFor returns the queue for a delay. repair says that the last one chosen was missing.
func (r *rabbit) slotFor(ctx context.Context, sub driver.Subscription, delay time.Duration, repair bool) (string, error) {
	slot, exists := r.room(sub).choose(delay)
	if !exists || repair {
		if err := r.declareSlot(ctx, sub, slot, repair); err != nil {
			return "", err
		}
		slot, _ = r.room(sub).choose(delay)
	}
	return slotName(sub, slot), nil
}

// declareSlot declares a slot or, without that right, learns which ones exist.
func (r *rabbit) declareSlot(ctx context.Context, sub driver.Subscription, slot time.Duration, repair bool) error {
	name, room := slotName(sub, slot), r.room(sub)
	return r.repair(ctx, fmt.Sprintln(name, repair), func(a *admin) error {
		var err error
		if !r.config.NoDeclare {
			if err = createSlot(a, sub, slot, repair); err == nil {
				room.mu.Lock()
				defer room.mu.Unlock()
				room.declared[slot], room.fixed = true, nil
				return nil
			}
			if !hasCode(err, amqp.AccessRefused) {
				return err
			}
		}
		// RabbitMQ logs each missing slot, so the whole grid is searched only when the policy's will not do.
		expected := policySlots(sub)
		existing, findErr := findSlots(a, sub, expected)
		partial := !repair && len(existing) == len(expected) && slices.Contains(existing, slot)
		if findErr == nil && !partial {
			existing, findErr = findSlots(a, sub, grid)
		}
		switch {
		case findErr != nil:
			return findErr
		case len(existing) > 0:
			room.mu.Lock()
			defer room.mu.Unlock()
			room.fixed, room.partial = existing, partial
			return nil
		case err != nil:
			return err
		default:
			return fmt.Errorf("declaring is off, and there is no retry queue such as %q", name)
		}
	})
}

func slotArgs(sub driver.Subscription, slot time.Duration) amqp.Table {
	args := deadLetterTo(quorumArgs(), hub(sub.Queue), sub.Queue)
	args[argMessageTTL] = slot.Milliseconds()
	return args
}

func createSlot(a *admin, sub driver.Subscription, slot time.Duration, repair bool) error {
	name := slotName(sub, slot)
	if err := a.ensureExchange(hub(sub.Queue)); err != nil {
		return err
	}
	_, existed, err := a.depth(name)
	if err != nil {
		return err
	}
	// Never adopted: one with other settings would deliver early, or to another queue.
	if err := a.declareQueue(name, slotArgs(sub, slot)); err != nil {
		return err
	}
	if err := a.bind(sub.Queue, sub.Queue, hub(sub.Queue)); err != nil {
		return err
	}
	if existed && !repair {
		return nil // Its creator binds it once that is safe. If not, a send comes back and asks for repair.
	}
	a.secureNewQueues(sub)
	return a.bind(name, name, hub(sub.Queue))
}

func findSlots(a *admin, sub driver.Subscription, among []time.Duration) (existing []time.Duration, err error) {
	for _, slot := range among {
		switch _, exists, err := a.depth(slotName(sub, slot)); {
		case exists:
			existing = append(existing, slot)
		case err != nil && !hasCode(err, amqp.AccessRefused):
			return nil, err
		}
	}
	return existing, nil
}
