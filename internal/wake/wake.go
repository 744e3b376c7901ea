// Package wake lets one goroutine tell another that there is work, without waiting for it.
package wake

// Up signals a channel with room for one signal. Signals that find it full are merged.
func Up(waiter chan<- struct{}) {
	select {
	case waiter <- struct{}{}:
	default:
	}
}
