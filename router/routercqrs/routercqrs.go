// Package routercqrs runs Watermill's CQRS processors on a Tailrace router.
//
// Each handler, or group of handlers, becomes a route. Its Topic comes from the
// processor's GenerateSubscribeTopic, and its Group and Name default to the
// handler's name. A command or event that cannot be decoded is a permanent failure.
package routercqrs

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/tailrace-go/tailrace/middleware"
	"github.com/tailrace-go/tailrace/router"
)

// Processors adds CQRS handlers to a router. Leave SubscriberConstructor out of
// the processors' configs.
type Processors struct {
	Router *router.Router
	// Route, if set, gives the settings for the named handler or group.
	Route func(handlerName string) router.Route
}

// AddCommandHandlers does what a cqrs.CommandProcessor's AddHandlers does.
func (p Processors) AddCommandHandlers(config cqrs.CommandProcessorConfig, handlers ...cqrs.CommandHandler) error {
	if config.AckCommandHandlingErrors {
		return errors.New("routercqrs: AckCommandHandlingErrors would drop failed commands; set Retry.MaxAttempts to 1 to park them at once")
	}
	c := newCollector(config.SubscriberConstructor != nil)
	config.SubscriberConstructor = noSubscriber[cqrs.CommandProcessorSubscriberConstructorParams]
	config.GenerateSubscribeTopic = noteTopic(c, config.GenerateSubscribeTopic,
		func(params cqrs.CommandProcessorGenerateSubscribeTopicParams) string {
			return params.CommandHandler.HandlerName()
		})
	config.OnHandle = tagErrors(config.OnHandle, func(params cqrs.CommandProcessorOnHandleParams) error {
		return params.Handler.Handle(params.Message.Context(), params.Command)
	})
	processor, err := cqrs.NewCommandProcessorWithConfig(c.scratch, config)
	if err != nil {
		return err
	}
	return p.addRoutes(c, processor.AddHandlers(handlers...))
}

// AddEventHandlers does what a cqrs.EventProcessor's AddHandlers does.
func (p Processors) AddEventHandlers(config cqrs.EventProcessorConfig, handlers ...cqrs.EventHandler) error {
	c := newCollector(config.SubscriberConstructor != nil)
	config.SubscriberConstructor = noSubscriber[cqrs.EventProcessorSubscriberConstructorParams]
	config.GenerateSubscribeTopic = noteTopic(c, config.GenerateSubscribeTopic,
		func(params cqrs.EventProcessorGenerateSubscribeTopicParams) string {
			return params.EventHandler.HandlerName()
		})
	config.OnHandle = tagErrors(config.OnHandle, func(params cqrs.EventProcessorOnHandleParams) error {
		return params.Handler.Handle(params.Message.Context(), params.Event)
	})
	processor, err := cqrs.NewEventProcessorWithConfig(c.scratch, config)
	if err != nil {
		return err
	}
	return p.addRoutes(c, processor.AddHandlers(handlers...))
}

// AddEventGroup does what a cqrs.EventGroupProcessor's AddHandlersGroup does.
// Its route is Ordered, as a group exists to take events in turn, unless it sets
// Concurrency, Key or IgnoreKeys.
func (p Processors) AddEventGroup(config cqrs.EventGroupProcessorConfig, group string, handlers ...cqrs.GroupEventHandler) error {
	c := newCollector(config.SubscriberConstructor != nil)
	c.ordered = true
	config.SubscriberConstructor = noSubscriber[cqrs.EventGroupProcessorSubscriberConstructorParams]
	config.GenerateSubscribeTopic = noteTopic(c, config.GenerateSubscribeTopic,
		func(params cqrs.EventGroupProcessorGenerateSubscribeTopicParams) string { return params.EventGroupName })
	config.OnHandle = tagErrors(config.OnHandle, func(params cqrs.EventGroupProcessorOnHandleParams) error {
		return params.Handler.Handle(params.Message.Context(), params.Event)
	})
	processor, err := cqrs.NewEventGroupProcessorWithConfig(c.scratch, config)
	if err != nil {
		return err
	}
	return p.addRoutes(c, processor.AddHandlersGroup(group, handlers...))
}

// collector lends a processor a Watermill router that never runs, to take the
// handlers that the processor builds.
type collector struct {
	scratch       *message.Router
	topics        map[string]string // by handler name
	ordered       bool
	hadSubscriber bool
}

func newCollector(hadSubscriber bool) *collector {
	return &collector{scratch: message.NewDefaultRouter(nil), topics: map[string]string{}, hadSubscriber: hadSubscriber}
}

func noSubscriber[Params any](Params) (message.Subscriber, error) {
	return nil, nil //nolint:nilnil // The scratch router never subscribes.
}

func noteTopic[Params any](c *collector, generate func(Params) (string, error), name func(Params) string) func(Params) (string, error) {
	if generate == nil {
		return nil // The processor reports it.
	}
	return func(params Params) (string, error) {
		if _, taken := c.topics[name(params)]; taken {
			return "", errors.New("another handler has that name")
		}
		topic, err := generate(params)
		c.topics[name(params)] = topic
		return topic, err
	}
}

// handlerError tells a handler's failures from the processor's own, which are
// untyped, and are all about the message: undecodable, or of an unknown type.
type handlerError struct{ error }

func tagErrors[Params any](custom, standard func(Params) error) func(Params) error {
	if custom == nil {
		custom = standard
	}
	return func(params Params) error {
		if err := custom(params); err != nil {
			return handlerError{err}
		}
		return nil
	}
}

func (p Processors) addRoutes(c *collector, err error) error {
	if err != nil {
		return err
	}
	if c.hadSubscriber {
		return errors.New("routercqrs: leave SubscriberConstructor unset; the router subscribes, as Processors.Route says")
	}
	for name, process := range c.scratch.Handlers() {
		var route router.Route
		if p.Route != nil {
			route = p.Route(name)
		}
		route.Topic, route.Group, route.Name = c.topics[name], cmp.Or(route.Group, name), cmp.Or(route.Name, name)
		route.Ordered = route.Ordered || c.ordered && route.Concurrency == 0 && route.Key == nil && !route.IgnoreKeys
		err := p.Router.Handle(route, func(msg *message.Message) error {
			_, err := process(msg)
			if failed, ok := errors.AsType[handlerError](err); ok {
				return failed.error
			}
			return middleware.BadPayload(err)
		})
		if err != nil {
			return fmt.Errorf("handler %q: %w", name, err)
		}
	}
	return nil
}
