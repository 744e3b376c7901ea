package rabbitmq

import (
	"cmp"
	"encoding/json"
	"strconv"
	"strings"
	"sync"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/convert"
)

const (
	headerUUID = wamqp.DefaultMessageUUIDHeaderKey
	// AMQP has no key and no null payload.
	headerKey         = convert.KeyMetadata
	headerNullPayload = "tailrace-null-payload"

	// A copy carries in headers what would be lost, refused or acted on again if it travelled natively.
	originalPrefix     = "tailrace-original-"
	headerExchange     = originalPrefix + "exchange"
	headerRoutingKey   = originalPrefix + "routing-key"
	headerUserID       = originalPrefix + "user-id"
	headerExpiration   = originalPrefix + "expiration"
	headerCC           = originalPrefix + "cc"
	headerDeliveryMode = originalPrefix + "delivery-mode"
	headerPriority     = originalPrefix + "priority"

	// A quorum queue adds these to a delivery.
	headerDeliveryCount = "x-delivery-count"
	headerAcquiredCount = "x-acquired-count"
)

// spareTables holds empty ones. A letter's table is a tenth of all that parking it allocates.
var spareTables = sync.Pool{New: func() any { return amqp.Table{} }}

// recycle takes the table of a publishing that nothing reads any more.
func recycle(table amqp.Table) {
	const largest = 64 // A cleared map keeps its size, and is that slow to range over.
	if len(table) <= largest {
		clear(table)
		spareTables.Put(table)
	}
}

func toPublishing(message *deadletter.Envelope) amqp.Publishing {
	headers := fillTable(spareTables.Get().(amqp.Table), message.Headers)
	if message.ID != "" {
		headers[headerUUID] = message.ID
	}
	if message.Key != nil {
		headers[headerKey] = string(message.Key)
	}
	if message.Payload == nil {
		headers[headerNullPayload] = "true"
	}
	p := &message.Properties
	return amqp.Publishing{
		Headers: headers, Body: message.Payload,
		ContentType: p.ContentType, ContentEncoding: p.ContentEncoding, CorrelationId: p.CorrelationID, ReplyTo: p.ReplyTo,
		MessageId: p.MessageID, Type: p.Type, AppId: p.AppID, UserId: p.UserID, Expiration: p.Expiration,
		Timestamp: p.Timestamp, Priority: p.Priority, DeliveryMode: p.DeliveryMode,
	}
}

// toOriginal prepares a new message, which is persistent unless it says otherwise.
func toOriginal(message *deadletter.Envelope) amqp.Publishing {
	publishing := toPublishing(message)
	publishing.DeliveryMode = cmp.Or(publishing.DeliveryMode, amqp.Persistent)
	return publishing
}

type copyOptions struct {
	// persist is for a queue that would lose a transient message in a restart.
	persist bool
	// toBack keeps a message with a high priority from overtaking the rest of its queue.
	toBack bool
}

// toCopy prepares a message that was received before. What it withholds is
// recorded in headers, as far as those stay within maxHeaderBytes.
func toCopy(message *deadletter.Envelope, maxHeaderBytes int, options copyOptions) amqp.Publishing {
	publishing := toPublishing(message)
	publishing.UserId, publishing.Expiration = "", ""
	delete(publishing.Headers, "CC")
	delete(publishing.Headers, "BCC")

	room := maxHeaderBytes - headerFrameSize(&publishing)
	record := func(name, value string) {
		if size := fieldSize(name, value); value != "" && size <= room {
			publishing.Headers[name] = value
			room -= size
		}
	}
	p := &message.Properties
	// Written even if empty, as it marks the copy.
	if size := fieldSize(headerExchange, p.Exchange); size <= room {
		publishing.Headers[headerExchange] = p.Exchange
		room -= size
	}
	record(headerRoutingKey, p.RoutingKey)
	record(headerUserID, p.UserID)
	record(headerExpiration, p.Expiration)
	if cc, found := message.Headers.Get("CC"); found {
		encoded, _ := json.Marshal(deadletter.Header{Value: cc}) // Whatever was received has a JSON form.
		record(headerCC, string(encoded))
	}
	if options.persist && p.DeliveryMode != amqp.Persistent {
		publishing.DeliveryMode = amqp.Persistent
		record(headerDeliveryMode, strconv.Itoa(int(p.DeliveryMode)))
	}
	if options.toBack && p.Priority > 0 {
		publishing.Priority = 0
		record(headerPriority, strconv.Itoa(int(p.Priority)))
	}
	return publishing
}

// fromConsumed converts a delivery from a work queue. Only one that came through
// a hub may claim another user id or routing key: producers cannot write there.
func fromConsumed(delivery *amqp.Delivery) deadletter.Envelope {
	return fromDelivery(delivery, strings.HasSuffix(delivery.Exchange, hubSuffix))
}

// fromParked converts a delivery from a parking queue. It is a copy of ours if it
// came through a hub, died after doing so, or was renewed through the default exchange.
func fromParked(delivery *amqp.Delivery) deadletter.Envelope {
	exchange := delivery.Exchange
	if deaths, _ := delivery.Headers["x-death"].([]any); len(deaths) > 0 && exchange != "" && !strings.HasSuffix(exchange, hubSuffix) {
		latest, _ := deaths[0].(amqp.Table)
		exchange, _ = latest["exchange"].(string)
		return fromDelivery(delivery, strings.HasSuffix(exchange, hubSuffix))
	}
	return fromDelivery(delivery, exchange == "" || strings.HasSuffix(exchange, hubSuffix))
}

func fromDelivery(d *amqp.Delivery, restoreOriginal bool) deadletter.Envelope {
	message := deadletter.Envelope{
		Payload: d.Body,
		Properties: deadletter.Properties{
			ContentType: d.ContentType, ContentEncoding: d.ContentEncoding, CorrelationID: d.CorrelationId, ReplyTo: d.ReplyTo,
			MessageID: d.MessageId, Type: d.Type, AppID: d.AppId, UserID: d.UserId, Expiration: d.Expiration,
			Timestamp: d.Timestamp.UTC(), Priority: d.Priority, DeliveryMode: d.DeliveryMode,
		},
	}
	// A copy's own address says nothing about the message.
	if isCopy := d.Headers[headerExchange] != nil || strings.HasSuffix(d.Exchange, hubSuffix); !isCopy || !restoreOriginal {
		message.Properties.Exchange, message.Properties.RoutingKey = d.Exchange, d.RoutingKey
	}
	if message.Payload == nil {
		message.Payload = []byte{}
	}
	for name, value := range d.Headers {
		text, isText := value.(string)
		switch {
		case name == headerUUID && text != "":
			message.ID = text
		case name == headerKey && isText:
			message.Key = []byte(text)
		case name == headerNullPayload && len(d.Body) == 0:
			message.Payload = nil
		case strings.HasPrefix(name, originalPrefix):
			if restoreOriginal {
				restore(&message, name, text)
			}
		case name != headerDeliveryCount && name != headerAcquiredCount:
			if message.Headers == nil {
				message.Headers = make(deadletter.Headers, 0, len(d.Headers))
			}
			message.Headers = append(message.Headers, deadletter.Header{Name: name, Value: fromField(value)})
		}
	}
	convert.SortHeaders(message.Headers)
	return message
}

func restore(message *deadletter.Envelope, header, value string) {
	p := &message.Properties
	octet, _ := strconv.ParseUint(value, 10, 8)
	switch header {
	case headerExchange:
		p.Exchange = value
	case headerRoutingKey:
		p.RoutingKey = value
	case headerUserID:
		p.UserID = value
	case headerExpiration:
		p.Expiration = value
	case headerDeliveryMode:
		p.DeliveryMode = uint8(octet)
	case headerPriority:
		p.Priority = uint8(octet)
	case headerCC:
		var cc deadletter.Header
		if json.Unmarshal([]byte(value), &cc) == nil {
			message.Headers = append(message.Headers, deadletter.Header{Name: "CC", Value: cc.Value})
		}
	}
}

func fillTable(table amqp.Table, headers deadletter.Headers) amqp.Table {
	for _, header := range headers {
		table[header.Name] = toField(header.Value)
	}
	return table
}

func toField(value any) any {
	switch value := value.(type) {
	case int: // The client would cut it to 32 bits.
		return int64(value)
	case deadletter.Decimal:
		return amqp.Decimal(value)
	case deadletter.Headers:
		return fillTable(make(amqp.Table, len(value)), value)
	case []any:
		return mapItems(value, toField)
	}
	return value
}

func fromField(value any) any {
	switch value := value.(type) {
	case time.Time:
		return value.UTC()
	case amqp.Decimal:
		return deadletter.Decimal(value)
	case amqp.Table:
		headers := make(deadletter.Headers, 0, len(value))
		for name, field := range value {
			headers = append(headers, deadletter.Header{Name: name, Value: fromField(field)})
		}
		convert.SortHeaders(headers)
		return headers
	case []any:
		return mapItems(value, fromField)
	}
	return value
}

func mapItems(items []any, convert func(any) any) []any {
	converted := make([]any, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}
