package driver

import (
	"context"
	"encoding/json"
)

// Planner is a Driver whose broker imports definitions, and can hold a topology
// that its owner changes later without the services.
type Planner interface {
	// Plan returns everything that the subscriptions will ever need, fitted to what exists. It changes nothing.
	Plan(ctx context.Context, subs []Subscription) (Plan, error)
	// Apply creates what is missing of that plan. After an error, Changes has what it did.
	Apply(ctx context.Context, subs []Subscription) (Plan, error)
}

// Plan is the topology of some subscriptions.
type Plan struct {
	// Definitions is a document that the broker imports.
	Definitions json.RawMessage `json:"definitions,omitempty"`
	// Changes lists what the broker lacks of it or, after Apply, what it has gained.
	Changes []string `json:"changes"`
	Grants  []Grant  `json:"grants,omitempty"`
	// Notes say where the plan gives way to what exists.
	Notes []string `json:"notes,omitempty"`
	// Findings are the holes that remain in the subscriptions' failure paths.
	Findings []Finding `json:"findings,omitempty"`
}

// Grant is the least that a user needs on one subscription, as patterns of names.
type Grant struct {
	// Role is "service" or "operator".
	Role         string `json:"role"`
	Subscription string `json:"subscription"`
	Configure    string `json:"configure"`
	Write        string `json:"write"`
	Read         string `json:"read"`
	// Tags are the user's own, such as the one that opens RabbitMQ's management API.
	Tags []string `json:"tags,omitempty"`
}
