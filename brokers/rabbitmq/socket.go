package rabbitmq

import (
	"bufio"
	"net"
	"sync"
)

const (
	readBufferBytes = 64 << 10
	maxUnsentBytes  = 256 << 10
)

// socket gathers writes. The client flushes after every publish and
// acknowledgement, and under load one system call for each costs more, on both
// ends, than everything else that Tailrace does.
type socket struct {
	net.Conn
	reader *bufio.Reader

	mu      sync.Mutex
	changed sync.Cond
	unsent  []byte
	err     error
}

func newSocket(conn net.Conn) *socket {
	s := &socket{Conn: conn, reader: bufio.NewReaderSize(conn, readBufferBytes)}
	s.changed.L = &s.mu
	go s.send()
	return s
}

// Read closes the socket when it fails, as on missed heartbeats. The client
// would first wait for a write that may be stuck for ever.
func (s *socket) Read(p []byte) (int, error) {
	n, err := s.reader.Read(p)
	if err != nil {
		_ = s.fail(err)
	}
	return n, err
}

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.unsent) >= maxUnsentBytes && s.err == nil {
		s.changed.Wait()
	}
	if s.err != nil {
		return 0, s.err
	}
	s.unsent = append(s.unsent, p...)
	s.changed.Broadcast()
	return len(p), nil
}

func (s *socket) send() {
	var batch []byte
	for {
		s.mu.Lock()
		for len(s.unsent) == 0 && s.err == nil {
			s.changed.Wait()
		}
		batch, s.unsent = s.unsent, batch[:0]
		failed := s.err != nil
		s.changed.Broadcast()
		s.mu.Unlock()
		if failed {
			return
		}
		if _, err := s.Conn.Write(batch); err != nil {
			_ = s.fail(err)
		}
	}
}

func (s *socket) Close() error { return s.fail(net.ErrClosed) }

func (s *socket) fail(cause error) error {
	s.mu.Lock()
	if s.err == nil {
		s.err = cause
	}
	s.changed.Broadcast()
	s.mu.Unlock()
	return s.Conn.Close()
}
