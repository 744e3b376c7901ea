package snapshots

import (
	"bytes"
	"compress/flate"
	"encoding/json"
	"sync"

	"github.com/tailrace-go/tailrace/deadletter"
)

// blockBytes is enough to compress well, and little to unpack for one letter.
const blockBytes = 128 << 10

// block is a run of messages in JSON. Their failure headers are so alike that they shrink to a tenth.
type block struct {
	mu     sync.Mutex
	data   []byte
	count  int
	sealed bool
}

type compressor struct {
	out    bytes.Buffer
	writer *flate.Writer
}

func (b *block) add(encoded []byte) (place int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.data = append(b.data, encoded...)
	b.count++
	return b.count - 1
}

// seal compresses the block, and returns its size. Nothing here can fail: the level is valid, and the output is memory.
func (b *block) seal(c *compressor) int {
	if c.writer == nil {
		c.writer, _ = flate.NewWriter(nil, flate.BestSpeed)
	}
	c.out.Reset()
	c.writer.Reset(&c.out)
	_, _ = c.writer.Write(b.data)
	_ = c.writer.Close()

	b.mu.Lock()
	defer b.mu.Unlock()
	b.data, b.sealed = bytes.Clone(c.out.Bytes()), true
	return len(b.data)
}

func (b *block) message(place int) (message deadletter.Envelope, err error) {
	b.mu.Lock()
	data, sealed := b.data, b.sealed
	b.mu.Unlock()
	decoder := json.NewDecoder(bytes.NewReader(data))
	if sealed {
		decoder = json.NewDecoder(flate.NewReader(bytes.NewReader(data)))
	}
	var encoded json.RawMessage
	for range place + 1 {
		if err := decoder.Decode(&encoded); err != nil {
			return message, err
		}
	}
	err = json.Unmarshal(encoded, &message)
	return message, err
}
