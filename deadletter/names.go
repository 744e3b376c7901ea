package deadletter

import "strings"

// parkingWords end the names of parking queues, after a dot, a hyphen or an underscore, in any letter case.
var parkingWords = []string{"dlq", "dlt", "error", "errors", "skipped", "poison", "deadletter", "dead-letter", "dead_letter"}

// originByName guesses whose letters a parking queue holds, from the usual suffixes.
func originByName(parkingQueue string) (queue string, conventional bool) {
	for _, word := range parkingWords {
		end := len(parkingQueue) - len(word) - 1
		if end > 0 && strings.IndexByte("._-", parkingQueue[end]) >= 0 && strings.EqualFold(parkingQueue[end+1:], word) {
			return parkingQueue[:end], true
		}
	}
	return parkingQueue, false
}

func holdsLettersOf(parkingQueue, queue string) bool {
	parkedFor, conventional := originByName(parkingQueue)
	return conventional && parkedFor == queue
}

// IsParkingName reports whether a queue is named as parking queues are, such as
// orders.dlq, orders-dlt, orders_error or error.
func IsParkingName(queue string) bool {
	_, conventional := originByName("any." + queue)
	return conventional || strings.HasPrefix(queue, "error.")
}
